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
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from wan_model import save_random
from watch import GIB, PROGRAMS, Peaks, watch, watch_gpus

# Blocks of the 1.3B model, and the latents' frames, height and width. The last is for a GPU.
WAN_JOBS = {"wan": (4, 4, 32, 32), "wan-long": (2, 4, 64, 64), "wan-480p": (30, 21, 60, 104)}
# Qwen3-MoE with 279 million parameters, 201 million of them in experts.
MOE: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 512,
    "norm_topk_prob": True,
}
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
    rank_gibibytes: float
    sent_gibibytes: float
    loss: float
    grad_norm: float


def prepare(job: str, folder: Path) -> list[str]:
    torch.manual_seed(0)
    rows = folder / "rows.safetensors"
    if job == "moe":
        Qwen3MoeForCausalLM(Qwen3MoeConfig(**MOE)).save_pretrained(folder / "model")
        save_file({"input_ids": torch.randint(MOE["vocab_size"], (10, 512))}, rows)
        return [f"--model={folder / 'model'}", f"--data={rows}"]
    if job == "smollm2":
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
        peaks = Peaks(*[watch_gpus(command)] * 2) if on_gpu else watch(command)
        steps = [json.loads(line) for line in metrics]
    seconds = median(step["seconds"] for step in steps[UNTIMED_STEPS:])
    sent = median(step["sent_bytes"] for step in steps[UNTIMED_STEPS:])
    sizes = (peaks.job / GIB, peaks.process / GIB, sent / GIB)
    return Run(seconds, *sizes, steps[-1]["loss"], steps[-1]["grad_norm"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("job", choices=[*WAN_JOBS, "smollm2", "moe"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--experts", type=int, default=2, help="moe: ranks on the expert axis")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args, passed_on = parser.parse_known_args()
    sides = dict(SIDES)
    if args.job == "moe":
        sides["expert-parallel"] = [*SIDES["candle-fsdp"], f"--expert-parallel={args.experts}"]
    with tempfile.TemporaryDirectory() as folder:
        flags = prepare(args.job, Path(folder)) + COMMON + [f"--device={args.device}", *passed_on]
        rounds = [
            [run([*side, *flags], args.device == "cuda") for side in sides.values()]
            for _ in range(args.rounds)
        ]
    medians = (Run(*map(median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True))
    results = dict(zip(sides, medians, strict=True))
    for name, result in results.items():
        print(
            f"{name:15} {result.seconds:6.2f} s a step  {result.gibibytes:5.2f} GiB  "
            f"{result.rank_gibibytes:5.2f} a rank  {result.sent_gibibytes:5.2f} sent a step  "
            f"loss {result.loss:.5f}  gradient norm {result.grad_norm:.5f}"
        )
    peer = results.pop("FSDP2")
    tolerance = 3e-2 if any("bf16" in flag for flag in passed_on) else 1e-3
    for name, ours in results.items():
        pairs = [(ours.loss, peer.loss), (ours.grad_norm, peer.grad_norm)]
        if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs):
            sys.exit("the losses or gradient norms differ, so the times cannot be compared")
        speed, memory = peer.seconds / ours.seconds, ours.gibibytes / peer.gibibytes
        print(f"{name}: {speed:.2f} times the speed in {memory:.2f} times the memory")


if __name__ == "__main__":
    main()
