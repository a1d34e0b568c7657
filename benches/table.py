"""Measures the main table of docs/performance.md, prints it, and draws its chart.

Each job's runs are kept in a file, so that the jobs can be measured one at a time. With no job it
only prints and draws.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import kernel_rates
from chart import draw
from jobs import COMMON, OURS, PEER, Run, prepare, run, spread
from watch import PROGRAMS

# The GFLOP of a step: its matrix products, forward and backward, with no recomputation.
JOBS = {"wan": 2460, "wan-long": 5600, "smollm2": 880}
# Our goals: the share of the FMA peak, in per cent, and the peak memory against FSDP2's.
TARGETS = {"wan": (90, 0.50), "wan-long": (90, 0.42), "smollm2": (85, 0.40)}
CORES = 2
CHECKPOINTED, BF16 = "--activation-checkpointing", "--param-dtype=bf16"
BASELINE = "An earlier build"


class Side(NamedTuple):
    command: list[str | Path]
    against: str | None = None
    """The side of ours that does the same job."""


# In the order that they run: each pair are neighbours, as a shared machine's speed drifts.
SIDES = {
    "FSDP2, compiled": Side([*PEER, "--compile"], "candle-fsdp"),
    "FSDP2": Side(PEER, "candle-fsdp"),
    "candle-fsdp": Side(OURS),
    BASELINE: Side(OURS, "candle-fsdp"),
    "Unsharded PyTorch": Side([*PEER, "--unsharded"], "candle-fsdp"),
    "FSDP2, bf16": Side([*PEER, BF16], "candle-fsdp, bf16"),
    "candle-fsdp, bf16": Side([*OURS, BF16]),
    "FSDP2, checkpointed": Side([*PEER, CHECKPOINTED], "candle-fsdp, checkpointed"),
    "candle-fsdp, checkpointed": Side([*OURS, CHECKPOINTED]),
}


class Round(NamedTuple):
    peak: float
    """The GFLOP/s of all cores at once, just before the round."""
    runs: dict[str, Run]


def fma_peak(program: Path) -> float:
    """All cores run together, since they may be threads of one physical core."""
    with ThreadPoolExecutor(CORES) as pool:
        timings = pool.map(kernel_rates.ours, [program] * CORES, ["fma_peak/100000"] * CORES)
        return sum(timing.rate(timing.fastest) for timing in timings)


def measure(job: str, sides: dict[str, Side], count: int) -> list[Round]:
    kernels, rounds = kernel_rates.build(), []
    with tempfile.TemporaryDirectory() as folder:
        flags = prepare(job, Path(folder)) + COMMON
        for _ in range(count):
            rounds.append(Round(fma_peak(kernels), {}))
            for name, side in sides.items():
                # The side's own flags come last, so that they override the common ones.
                program = [word for word in side.command if not str(word).startswith("--")]
                rounds[-1].runs[name] = run([*program, *flags, *side.command[len(program) :]])
                print(job, name, rounds[-1].runs[name], file=sys.stderr)
    return rounds


def load(file: Path) -> list[Round]:
    return [
        Round(peak, {name: Run(*fields) for name, fields in runs.items()})
        for peak, runs in json.loads(file.read_text())
    ]


def column(job: str, rounds: list[Round]) -> dict[str, str]:
    """A ratio is taken within each round, and then the median over the rounds."""
    ratios, figures = {}, {}
    # A neighbour's burst can halve one reading of the peak, which would flatter that round's share.
    peak = max(each.peak for each in rounds)
    for name in rounds[0].runs:
        runs = [each.runs[name] for each in rounds]
        figures[f"{name}: seconds a step"] = spread([one.seconds for one in runs], ".1f")
        figures[f"{name}: peak GiB"] = spread([one.gibibytes for one in runs], ".2f")
        if "," not in name:
            shares = [100 * JOBS[job] / one.seconds / peak for one in runs]
            figures[f"{name}: share of the FMA peak"] = spread(shares, ".0f", "%")
        if against := SIDES[name].against:
            pairs = [(each.runs[against], each.runs[name]) for each in rounds]
            for ours, peer in pairs:
                ours.check_against(peer, in_bf16="bf16" in name)
            speeds = [peer.seconds / ours.seconds for ours, peer in pairs]
            sizes = [ours.gibibytes / peer.gibibytes for ours, peer in pairs]
            ratios[f"Speed against {name}"] = spread(speeds, ".2f", "×")
            ratios[f"Peak memory against {name}"] = spread(sizes, ".2f", "×")
    share, memory = TARGETS[job]
    targets = {"Target: share of the FMA peak": f"{share}%", "Target: memory": f"{memory:.2f}×"}
    return ratios | figures | targets | {"The FMA peak, GFLOP/s": f"{peak:.0f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, action="append", default=[])
    peers = [name for name, side in SIDES.items() if side.against and name != BASELINE]
    parser.add_argument("--against", choices=peers, action="append", help="[default: FSDP2]")
    parser.add_argument("--baseline", type=Path, help="an earlier build of finetune, to race too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    args = parser.parse_args()

    chosen = args.against or ["FSDP2"]
    if args.baseline:
        SIDES[BASELINE] = SIDES[BASELINE]._replace(command=[args.baseline, *OURS[1:]])
        chosen.append(BASELINE)
    needed = chosen + [SIDES[name].against for name in chosen]
    sides = {name: side for name, side in SIDES.items() if name in needed}
    files = {job: PROGRAMS.parent / f"table-{job}.json" for job in JOBS}
    for job in args.job:
        files[job].write_text(json.dumps(measure(job, sides, args.rounds)))

    jobs = {job: load(file) for job, file in files.items() if file.exists()}
    if not jobs:
        parser.error("nothing has been measured yet; name a --job")
    columns = [column(job, rounds) for job, rounds in jobs.items()]
    kernel_rates.print_header("", *(f"`{job}`" for job in jobs))
    for row in dict.fromkeys(row for cells in columns for row in cells):
        kernel_rates.print_row([row, *(cells.get(row, "") for cells in columns)])
    if args.chart:
        medians = {
            job: {name: Run.median([each.runs[name] for each in rounds]) for name in rounds[0].runs}
            for job, rounds in jobs.items()
        }
        args.chart.write_text(draw(medians))


if __name__ == "__main__":
    main()
