"""Races the parts of Wan's pipeline with diffusers', at the released widths, and prints a table.

The weights are random, and both sides compute in f32 on all cores. Each run is a new process that
loads only the part that it needs, warms up on one frame, and times one clip. It fails if the
results differ, or if ours is under 1.3 times as fast or takes more memory.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from jobs import spread
from safetensors.torch import load_file, save_file
from watch import GIB, PROGRAMS, watch

LEAST_SPEED, MOST_ERROR = 1.3, 1e-4
SIDES: list[list[str | Path]] = [
    [PROGRAMS / "wan-pipeline"],
    [sys.executable, Path(__file__).with_name("wan_pipeline_peer.py")],
]
VAES: dict[str, dict[str, Any]] = {
    "2.1": {},
    "2.2": {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
    | {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    | {"latents_mean": [0.0] * 48, "latents_std": [1.0] * 48},
}
JOBS = [f"{job}-{vae}" for vae in VAES for job in ("encode", "decode")] + ["sample"]


class Run(NamedTuple):
    seconds: float
    gibibytes: float
    result: torch.Tensor


def prepare_sample(folder: Path) -> list[str | Path]:
    """A step with guidance of four blocks of Wan 1.3B, on 9 x 256 x 416 pixels: 1,248 tokens."""
    model, input_file = folder / "transformer", folder / "input.safetensors"
    torch.manual_seed(0)
    WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=4).save_pretrained(model)
    # The lengths are about those of a detailed prompt, and of Wan's usual negative one.
    texts = {"text": torch.randn(100, 4096), "negative": torch.randn(126, 4096)}
    save_file(texts, model / "texts.safetensors")
    timed = torch.randn(16, 3, 32, 52)
    save_file({"warm_up": timed[:, :1].clone().contiguous(), "timed": timed}, input_file)
    return ["sample", model, input_file]


def prepare(name: str, folder: Path, frames: int, height: int, width: int) -> list[str | Path]:
    """Writes a job's model and input, and returns the arguments that both sides take."""
    if name == "sample":
        return prepare_sample(folder)
    job, version = name.split("-")
    model, input_file = folder / f"vae-{version}", folder / "input.safetensors"
    torch.manual_seed(0)
    if not model.exists():
        AutoencoderKLWan(**VAES[version]).save_pretrained(model)
    config = AutoencoderKLWan.load_config(model)
    factor = config["scale_factor_spatial"]
    torch.manual_seed(1)
    if job == "encode":
        timed = torch.rand(3, frames, height, width) * 2 - 1
    else:
        timed = torch.randn(config["z_dim"], frames // 4 + 1, height // factor, width // factor)
    save_file({"warm_up": timed[:, :1].clone().contiguous(), "timed": timed}, input_file)
    return [job, model, input_file]


def run(command: list[str | Path], folder: Path) -> Run:
    peaks = watch([*command, folder / "output.safetensors"])
    output = load_file(folder / "output.safetensors")
    return Run(float(output["seconds"]), peaks.job / GIB, output["result"].clone())


def race(name: str, arguments: list[str | Path], folder: Path, rounds: int) -> bool:
    """Prints the job's row, and returns whether it meets the targets."""
    runs = [[run([*side, *arguments], folder) for side in SIDES] for _ in range(rounds)]
    ours, theirs = runs[0]
    error = float((ours.result - theirs.result).norm() / theirs.result.norm())
    seconds = [[run.seconds for run in side] for side in zip(*runs, strict=True)]
    memory = [median(run.gibibytes for run in side) for side in zip(*runs, strict=True)]
    speed = median(seconds[1]) / median(seconds[0])
    cells = [name, *(spread(side, ".2f", " s") for side in seconds), f"{speed:.2f}×"]
    cells += [*(f"{side:.2f} GiB" for side in memory), f"{error:.0e}"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return speed >= LEAST_SPEED and memory[0] <= memory[1] and error <= MOST_ERROR


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--frames", type=int, default=9, help="4n + 1")
    parser.add_argument("--height", type=int, default=128, help="a multiple of 16")
    parser.add_argument("--width", type=int, default=128, help="a multiple of 16")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}")
    print("| Job | candle-fsdp | diffusers | Speed | Our memory | Theirs | Relative error |")
    print("| --- " * 7 + "|")
    passed = []
    with tempfile.TemporaryDirectory() as folder:
        for name in args.jobs or JOBS:
            arguments = prepare(name, Path(folder), args.frames, args.height, args.width)
            passed.append(race(name, arguments, Path(folder), args.rounds))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
