"""Measures the main table of docs/performance.md, prints it, and draws its chart.

Each job's runs are kept in a file, so that the jobs can be measured one at a time. With no job it
only prints and draws.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from chart import draw
from jobs import COMMON, OURS, PEER, Run, prepare, run
from watch import PROGRAMS

JOBS = ("wan", "wan-long", "smollm2")
# These are for their memory, which is at its peak by the second step.
CHECKPOINTED = ["--activation-checkpointing", "--steps=2"]
BF16 = ["--param-dtype=bf16"]
# Without these PyTorch's bf16 is several times slower than its f32, and ours is widened anyway.
HAS_BF16_INSTRUCTIONS = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
WIDENING: list[str | Path] = ["env", "CANDLE_FSDP_ISA=avx512"] if HAS_BF16_INSTRUCTIONS else []
ON_BF16_INSTRUCTIONS = {"FSDP2, bf16": (PEER, BF16), "candle-fsdp, bf16": (OURS, BF16)}
# In the order that they run: the closest pairs are neighbours, as a shared machine's speed drifts.
SIDES = {
    **(ON_BF16_INSTRUCTIONS if HAS_BF16_INSTRUCTIONS else {}),
    "FSDP2, compiled": (PEER, ["--compile"]),
    "FSDP2": (PEER, []),
    "candle-fsdp, bf16 widened": ([*WIDENING, *OURS], BF16),
    "candle-fsdp": (OURS, []),
    "Unsharded PyTorch": (PEER, ["--unsharded"]),
    "FSDP2, checkpointed": (PEER, CHECKPOINTED),
    "candle-fsdp, checkpointed": (OURS, CHECKPOINTED),
}
Results = dict[str, Run]
RATIOS: dict[str, Callable[[Results], float]] = {
    "Speed against FSDP2, the faster of plain and compiled": lambda runs: (
        min(runs["FSDP2"].seconds, runs["FSDP2, compiled"].seconds) / runs["candle-fsdp"].seconds
    ),
    "Speed against unsharded PyTorch": lambda runs: (
        runs["Unsharded PyTorch"].seconds / runs["candle-fsdp"].seconds
    ),
    "Speed in bf16, widened, against our f32": lambda runs: (
        runs["candle-fsdp"].seconds / runs["candle-fsdp, bf16 widened"].seconds
    ),
    "Memory against FSDP2": lambda runs: runs["candle-fsdp"].gibibytes / runs["FSDP2"].gibibytes,
    "The same, both checkpointed": lambda runs: (
        runs["candle-fsdp, checkpointed"].gibibytes / runs["FSDP2, checkpointed"].gibibytes
    ),
}
if HAS_BF16_INSTRUCTIONS:
    RATIOS["Speed against FSDP2, both in bf16"] = lambda runs: (
        runs["FSDP2, bf16"].seconds / runs["candle-fsdp, bf16"].seconds
    )


def measure(job: str, rounds: int) -> Results:
    runs: dict[str, list[Run]] = {name: [] for name in SIDES}
    with tempfile.TemporaryDirectory() as folder:
        flags = prepare(job, Path(folder)) + COMMON
        for name, (program, own_flags) in [*SIDES.items()] * rounds:
            runs[name].append(run([*program, *flags, *own_flags]))
            print(job, name, runs[name][-1], file=sys.stderr)
    return {name: Run.median(runs[name]) for name in SIDES}


def check(results: Results) -> None:
    for name in ("FSDP2", "FSDP2, compiled", "Unsharded PyTorch"):
        results["candle-fsdp"].check_against(results[name], in_bf16=False)
    ours, peer = results["candle-fsdp, checkpointed"], results["FSDP2, checkpointed"]
    ours.check_against(peer, in_bf16=False)
    if HAS_BF16_INSTRUCTIONS:
        for name in ("candle-fsdp, bf16", "candle-fsdp, bf16 widened"):
            results[name].check_against(results["FSDP2, bf16"], in_bf16=True)


def print_table(corner: str, jobs: list[str], rows: dict[str, list[str]]) -> None:
    print(f"| {corner} | {' | '.join(f'`{job}`' for job in jobs)} |")
    print("| --- " * (1 + len(jobs)) + "|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, action="append", default=[])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    args = parser.parse_args()
    files = {job: PROGRAMS.parent / f"table-{job}.json" for job in JOBS}
    for job in args.job:
        files[job].write_text(json.dumps(measure(job, args.rounds)))
    jobs = {
        job: {name: Run(*fields) for name, fields in json.loads(file.read_text()).items()}
        for job, file in files.items()
        if file.exists()
    }
    if not jobs:
        parser.error("nothing has been measured yet; name a --job")
    for results in jobs.values():
        check(results)
    ratios = {name: [f"{of(runs):.2f}×" for runs in jobs.values()] for name, of in RATIOS.items()}
    print_table("", list(jobs), ratios)
    figures = {
        name: [f"{runs[name].seconds:.1f} / {runs[name].gibibytes:.2f}" for runs in jobs.values()]
        for name in sorted(SIDES, key=str.lower)
    }
    print_table("Seconds a step / peak GiB", list(jobs), figures)
    if args.chart:
        args.chart.write_text(draw(jobs))


if __name__ == "__main__":
    main()
