"""Times `finetune` and PyTorch's FSDP2 on one job, in turns, and prints the ratios.

Flags that it does not know go to both sides. Both start from the same weights and must agree on
the last step's loss and gradient norm.
"""

import argparse
import tempfile
from pathlib import Path

from jobs import COMMON, OURS, PEER, WAN_JOBS, Run, prepare, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("job", choices=[*WAN_JOBS, "smollm2", "moe", "llama-1b"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--experts", type=int, default=2, help="moe: ranks on the expert axis")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ours", action="append", default=[], help="a flag for finetune alone")
    parser.add_argument("--rehearse", action="store_true", help="a tiny job, and FSDP2 on the CPU")
    args, passed_on = parser.parse_known_args()
    device = f"--device={args.device}"
    ours = [*OURS, device, *args.ours]
    sides = {"candle-fsdp": ours, "FSDP2": PEER if args.rehearse else [*PEER, device]}
    if args.job == "moe":
        sides["expert-parallel"] = [*ours, f"--expert-parallel={args.experts}"]
    with tempfile.TemporaryDirectory() as folder:
        flags = prepare(args.job, Path(folder), tiny=args.rehearse) + COMMON + passed_on
        rounds = [
            [run([*side, *flags], args.device == "cuda") for side in sides.values()]
            for _ in range(args.rounds)
        ]
    results = dict(zip(sides, map(Run.median, zip(*rounds, strict=True)), strict=True))
    for name, result in results.items():
        print(
            f"{name:15} {result.seconds:6.2f} s a step  {result.gibibytes:5.2f} GiB  "
            f"{result.rank_gibibytes:5.2f} a rank  {result.sent_gibibytes:5.2f} sent a step  "
            f"loss {result.loss:.5f}  gradient norm {result.grad_norm:.5f}"
        )
    peer = results.pop("FSDP2")
    for name, result in results.items():
        result.check_against(peer, in_bf16=any("bf16" in flag for flag in passed_on))
        speed, memory = peer.seconds / result.seconds, result.gibibytes / peer.gibibytes
        print(f"{name}: {speed:.2f} times the speed in {memory:.2f} times the memory")


if __name__ == "__main__":
    main()
