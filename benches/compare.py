"""Times `finetune` and PyTorch's FSDP2 on one job, in turns, and prints the ratios.

Flags that it does not know go to both sides. Both start from the same weights and must agree on
the last step's loss and gradient norm.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from wan_model import save_random
from watch import GIB, PROGRAMS, watch, watch_gpus

# Blocks of the 1.3B model, and the latents' frames, height and width. The last is for a GPU.
WAN_JOBS = {"wan": (4, 4, 32, 32), "wan-long": (2, 4, 64, 64), "wan-480p": (30, 21, 60, 104)}
SIDES: dict[str, list[str | Path]] = {
    "candle-fsdp": [PROGRAMS / "finetune"],
    "FSDP2": [sys.executable, Path(__file__).with_name("peer.py")],
}
COMMON = [
    "--nproc=2",
    "--param-dtype=f32",
    "--batch-size=2",
    "--steps=5",
    "--lr=1e-5",
    "--no-shuffle",
]
UNTIMED_STEPS = 2


class Run(NamedTuple):
    seconds: float
    gibibytes: float
    loss: float
    grad_norm: float


def prepare(job: str, folder: Path) -> list[str]:
    torch.manual_seed(0)
    if job == "smollm2":
        rows = folder / "rows.safetensors"
        save_file({"input_ids": torch.randint(49152, (10, 512))}, rows)
        return ["--model=HuggingFaceTB/SmolLM2-135M", f"--data={rows}"]
    blocks, *size = WAN_JOBS[job]
    save_random(folder / "model", blocks, torch.float32)
    (folder / "clips").mkdir()
    for name, sigma in (("a", 0.25), ("b", 0.75)):
        clip = {key: torch.randn(16, *size) for key in ("latents", "noise")}
        clip.update(sigma=torch.tensor([sigma]), prompt_embeds=torch.randn(512, 4096))
        save_file(clip, folder / "clips" / f"{name}.safetensors")
    return [f"--model={folder / 'model'}", f"--data={folder / 'clips'}"]


def run(command: list[str | Path], on_gpu: bool) -> Run:
    with tempfile.NamedTemporaryFile("r") as metrics:
        command = [*command, f"--metrics={metrics.name}"]
        peak = watch_gpus(command) if on_gpu else watch(command).job
        steps = [json.loads(line) for line in metrics]
    seconds = median(step["seconds"] for step in steps[UNTIMED_STEPS:])
    return Run(seconds, peak / GIB, steps[-1]["loss"], steps[-1]["grad_norm"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("job", choices=[*WAN_JOBS, "smollm2"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args, passed_on = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = prepare(args.job, Path(folder)) + COMMON + [f"--device={args.device}", *passed_on]
        rounds = [
            [run([*side, *flags], args.device == "cuda") for side in SIDES.values()]
            for _ in range(args.rounds)
        ]
    ours, peer = (Run(*map(median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True))
    for name, result in zip(SIDES, (ours, peer), strict=True):
        print(
            f"{name:12} {result.seconds:6.2f} s a step  {result.gibibytes:5.2f} GiB  "
            f"loss {result.loss:.5f}  gradient norm {result.grad_norm:.5f}"
        )
    tolerance = 3e-2 if any("bf16" in flag for flag in passed_on) else 1e-3
    pairs = [(ours.loss, peer.loss), (ours.grad_norm, peer.grad_norm)]
    if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs):
        sys.exit("the losses or gradient norms differ, so the times cannot be compared")
    speed, memory = peer.seconds / ours.seconds, ours.gibibytes / peer.gibibytes
    print(f"{speed:.2f} times the speed in {memory:.2f} times the memory")


if __name__ == "__main__":
    main()
