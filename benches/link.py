"""Times `finetune` over MPI on two hosts with a slow link between them.

It shows how much of the link's time prefetch hides, and what hybrid sharding saves. It needs root,
Open MPI and `cargo build --release --features mpi`, but only Python's standard library.
"""

import argparse
import json
import math
import random
import re
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

from watch import PROGRAMS

CONFIG = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_attention_heads": 8,
    "num_hidden_layers": 8,
    "vocab_size": 1024,
}
ROWS, TOKENS = 4, 384
UNTIMED_STEPS = 1


class Run(NamedTuple):
    seconds: float
    """Of the median step."""
    megabytes: float
    """In a step, in each direction."""
    loss: float


@dataclass
class Job:
    folder: Path
    steps: int

    def prepare(self) -> None:
        (self.folder / "config.json").write_text(json.dumps(CONFIG))
        ids = struct.pack(
            f"<{ROWS * TOKENS}q", *random.Random(0).choices(range(1024), k=ROWS * TOKENS)
        )
        entry = {"dtype": "I64", "shape": [ROWS, TOKENS], "data_offsets": [0, len(ids)]}
        header = json.dumps({"input_ids": entry}).encode().ljust(128)
        (self.folder / "rows.safetensors").write_bytes(
            struct.pack("<Q", len(header)) + header + ids
        )

    def run(self, ranks_a_host: int, rate: str, *flags: str) -> Run:
        with tempfile.NamedTemporaryFile("r") as metrics:
            command: list[str | Path] = [
                *(Path(__file__).with_name("two-hosts"), str(ranks_a_host), rate),
                *(PROGRAMS / "finetune", f"--model={self.folder}", "--random-init"),
                *(f"--data={self.folder / 'rows.safetensors'}", f"--metrics={metrics.name}"),
                *(f"--steps={self.steps}", f"--batch-size={ROWS}", f"--micro-batch-size={ROWS}"),
                *flags,
            ]
            ended = subprocess.run(command, capture_output=True, text=True, check=False)
            steps = [json.loads(line) for line in metrics]
        carried = re.search(r"carried (\d+) bytes in and (\d+) out", ended.stdout)
        if ended.returncode or not carried:
            sys.exit(ended.stdout + ended.stderr)
        seconds = [step["seconds"] for step in steps[UNTIMED_STEPS:]]
        megabytes = sum(map(int, carried.groups())) / 2 / self.steps / 1e6
        print(
            f"2 x {ranks_a_host} ranks  {rate:9}  {' '.join(flags):14}  "
            f"{median(seconds):5.2f} s a step ({min(seconds):.2f} to {max(seconds):.2f})  "
            f"{megabytes:4.0f} MB each way",
            flush=True,
        )
        return Run(median(seconds), megabytes, steps[-1]["loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=int, default=1000, help="the link's rate, a second")
    parser.add_argument("--steps", type=int, default=7, choices=range(2, 1000), metavar="K")
    args = parser.parse_args()
    rate = f"{args.megabits}mbit"
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder), args.steps)
        job.prepare()
        free, ahead, late = (
            job.run(1, "unlimited"),
            job.run(1, rate),
            job.run(1, rate, "--no-prefetch"),
        )
        free_four, full, hybrid = (
            job.run(2, "unlimited"),
            job.run(2, rate),
            job.run(2, rate, "--shard-size=2"),
        )
    if not all(
        math.isclose(run.loss, free.loss, rel_tol=1e-4)
        for run in (ahead, late, free_four, full, hybrid)
    ):
        sys.exit("the losses differ, so the times cannot be compared")
    for name, run in (("with", ahead), ("without", late)):
        busy, added = run.megabytes * 8 / args.megabits, run.seconds - free.seconds
        hidden = 1 - added / busy
        print(f"{name} prefetch, {busy:.2f} s of traffic add {added:.2f} s: {hidden:.0%} is hidden")
    print(
        f"hybrid sharding has {full.seconds / hybrid.seconds:.2f} times the speed "
        f"with {hybrid.megabytes / full.megabytes:.2f} times the traffic"
    )


if __name__ == "__main__":
    main()
