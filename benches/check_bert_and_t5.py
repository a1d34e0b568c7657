"""Fine-tunes BERTs and T5s from the Hub with the example `bert-and-t5` and with transformers.

It compares each step's loss in f32 and in bf16, and then the loss of what the example exported,
as transformers and PEFT load it. Name models to check only those.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from bert_and_t5 import load, mean_loss, train
from peft import PeftModel
from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "examples/data/reviews.jsonl"
MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "google/flan-t5-small",
]
STEPS, BATCH_SIZE, LR = 4, 5, 5e-5
# Relative to the largest loss. In bf16 the two sides round in different places.
LIMITS = {False: 1e-4, True: 2e-2}


def run(model: str | Path, output: Path, *flags: str) -> list[float]:
    """The losses that the example prints: one for each step, then that of validation."""
    command = [str(ROOT / "target/release/bert-and-t5"), "--nproc=2", "--no-randomness"]
    command += [f"--model={model}", f"--output={output}", f"--batch-size={BATCH_SIZE}"]
    command += [f"--data={DATA}", f"--validation-data={DATA}", *flags]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [float(loss) for loss in re.findall(r"loss (\S+)", printed)]


def compare(what: str, got: list[float], want: list[float], limit: float) -> bool:
    error = max(abs(a - b) for a, b in zip(got, want, strict=True)) / max(want)
    print(f"{what}: {got[0]:.4f} to {got[-1]:.4f}, off by {error:.1e} (limit {limit:.0e})")
    return error <= limit


def check(name: str, folder: Path) -> bool:
    lines = [json.loads(line) for line in DATA.read_text().splitlines()]
    batches = [lines[at * BATCH_SIZE :][:BATCH_SIZE] for at in range(STEPS)]
    # Both sides start from the head that the example draws. A T5 needs none.
    run(name, folder / "start", "--steps=0")
    start = name if "t5" in name else folder / "start"
    tokenizer, results = AutoTokenizer.from_pretrained(folder / "start"), []
    for bf16, limit in LIMITS.items():
        what, output = f"{name} in {'bf16' if bf16 else 'f32'}", folder / f"tuned-{bf16}"
        *got, last = run(name, output, f"--steps={STEPS}", f"--lr={LR}", *["--bf16"] * bf16)
        results.append(compare(what, got, train(load(start), tokenizer, batches, LR, bf16), limit))
        with torch.no_grad():
            exported = mean_loss(load(output), tokenizer, lines, bf16).item()
        results.append(compare("  its export", [last], [exported], limit))
    last = run(name, folder / "lora", f"--steps={STEPS}", "--lr=1e-3", "--lora-rank=4")[-1]
    with torch.no_grad():
        adapted = mean_loss(
            PeftModel.from_pretrained(load(start), folder / "lora"), tokenizer, lines
        )
    return compare("  a LoRA in PEFT", [last], [adapted.item()], LIMITS[False]) and all(results)


def main() -> None:
    results = []
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            results.append(check(name, Path(folder)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
