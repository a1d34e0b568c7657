"""Measures what eight bits do to SmolLM2-135M's losses: in a LoRA's base, and in AdamW's moments.

Fails if any loss with 8-bit moments is more than 1% from that of the same step with f32 moments.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

from small_updates import PRINT_TEXT, train

LAST = 10


def losses(folder: Path, flags: list[str]) -> list[float]:
    metrics = folder / "metrics.jsonl"
    metrics.write_text("")
    train(folder / "text.txt", folder / "out", [*flags, f"--metrics={metrics}", "--overwrite"])
    return [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]


def compare(name: str, got: list[float], want: list[float]) -> float:
    gaps = [abs(one / other - 1) for one, other in zip(got, want, strict=True)]
    last = mean(got[-LAST:]) / mean(want[-LAST:]) - 1
    print(f"{name}: mean gap {mean(gaps):.2%}, worst {max(gaps):.2%}, last {LAST} {last:+.2%}")
    return max(gaps)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        text = subprocess.check_output(PRINT_TEXT, cwd=Path(__file__).parents[1])
        (folder / "text.txt").write_bytes(text)
        lora = ["--lora-rank=16", "--steps=50"]
        exact = losses(folder, lora)
        for dtype in ("int8", "fp8"):
            compare(f"{dtype} base", losses(folder, [*lora, f"--base-dtype={dtype}"]), exact)
        full = ["--steps=100", "--lr=1e-4"]
        in_8_bits = losses(folder, [*full, "--optimizer=adamw-8bit"])
        sys.exit(compare("8-bit moments", in_8_bits, losses(folder, full)) > 0.01)


if __name__ == "__main__":
    main()
