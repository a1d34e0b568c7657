"""Checks the GPU path on this host, races FSDP2, and adds all that it finds to one report.

It needs no Rust and no network. Each part ends within ten minutes, and can be run alone.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from watch import PROGRAMS

BENCHES = Path(__file__).resolve().parent
CHECK = str(PROGRAMS / "gpu-check")
PARTS = ["check", "kernels", "sanitizer", "wan", "wan-keep-attention", "decoder"]
SECONDS_A_PART = 570
# A GPU counts as free if other programs hold less than this share of its memory.
MOST_IN_USE = 0.05


def environment() -> dict[str, str]:
    """Ours, with the kit's Python packages and the CUDA libraries that come with PyTorch."""
    nvidia = find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or []
    more = {
        "LD_LIBRARY_PATH": [str(path) for root in roots for path in Path(root).glob("*/lib")],
        "PYTHONPATH": [str(BENCHES.parent / "site")],
    }
    paths = {name: [os.environ.get(name), *folders] for name, folders in more.items()}
    joined = {name: os.pathsep.join(filter(None, folders)) for name, folders in paths.items()}
    switches = ["PYTHONUNBUFFERED", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_PROGRESS_BARS"]
    return {**os.environ, **joined, **dict.fromkeys(switches, "1")}


def run(command: list[str]) -> tuple[bool, str]:
    """Whether it succeeded, and all that it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=environment(), start_new_session=True
        )
        try:
            passed, ending = process.wait(SECONDS_A_PART) == 0, ""
        except subprocess.TimeoutExpired:
            passed, ending = False, f"\nstopped after {SECONDS_A_PART} s"
        finally:
            # A rank that is left behind would hold its GPU against the next part.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return passed, (log.read() + ending).strip()


def usable_gpus() -> list[str]:
    """A line for each GPU. It exits with advice if the host cannot run the programs."""
    if not shutil.which("nvidia-smi"):
        sys.exit("error: there is no nvidia-smi; install NVIDIA's driver, 580 or later")
    query = "--query-gpu=name,driver_version,memory.used,memory.total"
    answered, listing = run(["nvidia-smi", query, "--format=csv,noheader,nounits"])
    if not answered:
        sys.exit(f"error: the driver does not answer; install it again, or reboot:\n{listing}")
    gpus = []
    for index, line in enumerate(listing.splitlines()):
        name, driver, used, total = line.rsplit(", ", 3)
        if int(used) > MOST_IN_USE * int(total):
            sys.exit(f"error: {used} MiB of GPU {index} are in use; end the programs that hold it")
        gpus.append(f"GPU {index}: {name}, {total} MiB, driver {driver}")
    missing = [line.split()[0] for line in run(["ldd", CHECK])[1].splitlines() if "=> not" in line]
    if missing:
        sys.exit(
            f"error: {', '.join(missing)} cannot be found; run this with a Python that has "
            "PyTorch for CUDA 13 and nvidia-curand, or put CUDA 13 and NCCL on LD_LIBRARY_PATH"
        )
    started, printed = run([CHECK, "start"])
    if not started:
        sys.exit(printed)
    return gpus


def command_of(part: str, gpus: int, rehearse: bool) -> list[str]:
    small = ["--small"] if rehearse else []
    if part in ("check", "kernels"):
        return [CHECK, *(["rates"] if part == "kernels" else []), *small]
    if part == "sanitizer":
        options = ["--tool=memcheck", "--target-processes=all", "--error-exitcode=1"]
        return ["compute-sanitizer", *options, CHECK, "layers", "attention", "--small"]
    race = [sys.executable, str(BENCHES / "compare.py")]
    race += ["llama-1b"] if part == "decoder" else ["wan-480p", "--activation-checkpointing"]
    race += ["--device=cuda", "--param-dtype=bf16", f"--nproc={gpus}", f"--batch-size={gpus}"]
    race += ["--ours=--keep-attention"] if part == "wan-keep-attention" else []
    return race + (["--rehearse", "--rounds=1"] if rehearse else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--rehearse", action="store_true", help="small jobs, for the stand-ins")
    args = parser.parse_args()
    for part in set(args.parts) - set(PARTS):
        parser.error(f"there is no part {part!r}; choose from {', '.join(PARTS)}")

    def record(title: str, text: str) -> None:
        section = f"## {title}\n\n```text\n{text}\n```\n"
        print(section, flush=True)
        with args.report.open("a") as report:
            print(section, file=report)

    gpus, build = usable_gpus(), BENCHES.parent / "build.txt"
    host = [time.strftime("%F %T %Z"), *gpus, *([build.read_text()] if build.exists() else [])]
    title = "A rehearsal: no figure below is a GPU's" if args.rehearse else "The host"
    record(title, "\n".join(host).strip())
    failed = []
    for part in args.parts or PARTS:
        command, began = command_of(part, len(gpus), args.rehearse), time.monotonic()
        if shutil.which(command[0]):
            passed, printed = run(command)
        else:
            passed, printed = False, f"{command[0]} is not on PATH; add the CUDA toolkit's bin/"
        outcome = f"{'passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s"
        record(f"{part}: {outcome}", f"$ {' '.join(command)}\n{printed}")
        failed += [] if passed else [part]
    if failed:
        sys.exit(f"error: {', '.join(failed)} failed; see {args.report}")


if __name__ == "__main__":
    main()
