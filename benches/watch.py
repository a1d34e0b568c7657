"""Running a command while sampling the memory of all its processes."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = Path(__file__).resolve().parents[1] / "target" / "release"
GIB = 1 << 30


@dataclass
class Peaks:
    """In bytes."""

    job: int = 0
    """The private memory of all processes, plus the most that any has mapped or shared."""
    process: int = 0
    """The private memory of one process."""


def family(pid: int) -> list[int]:
    found = [pid]
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in listing.read_text().split():
            found += family(int(child))
    return found


def resident(pid: int) -> tuple[int, int]:
    """Private bytes, and bytes of files and shared memory."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    sizes = {line.split()[0]: int(line.split()[1]) << 10 for line in lines if line[:3] == "Rss"}
    private = sizes.pop("RssAnon:", 0)
    return private, sum(sizes.values())


def watch(command: Sequence[str | Path], interval: float = 0.05) -> Peaks:
    peaks = Peaks()
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            time.sleep(interval)
            try:
                private, mapped = zip(*map(resident, family(process.pid)), strict=True)
            except OSError:  # one of them ended while it was being read
                continue
            peaks.job = max(peaks.job, sum(private) + max(mapped))
            peaks.process = max(peaks.process, *private)
    if process.returncode:
        sys.exit(f"{command[0]} ended with status {process.returncode}")
    return peaks


def watch_gpus(command: Sequence[str | Path]) -> int:
    """The most memory, in bytes, that the driver reports in use on any one GPU."""
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=200"]
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(["nvidia-smi", *query], stdout=log) as sampler:
            try:
                watch(command)
            finally:
                sampler.terminate()
        log.seek(0)
        return max(int(line) for line in log) << 20
