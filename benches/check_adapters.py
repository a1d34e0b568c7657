"""Trains LoRA adapters with `finetune`, and loads them in PEFT, diffusers and transformers.

Every step takes all the samples, so our loss at the step after a save is that of the saved model.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from peer import load, summed_loss, terms
from peft import PeftModel
from watch import PROGRAMS

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "fixtures"
CASES = {"llama-tied": "rows.safetensors", "llama-indexed": "rows.safetensors", "wan": "clips"}
SAMPLES, STEPS, LIMIT = 7, 4, 1e-5


def check(base: Path, data: Path, folder: Path) -> bool:
    adapter, merged, run, metrics = (folder / name for name in ("adapter", "merged", "run", "log"))
    train: list[str | Path] = [PROGRAMS / "finetune", f"--model={base}", f"--data={data}"]
    train += [f"--batch-size={SAMPLES}", f"--checkpoint-dir={run}", f"--metrics={metrics}"]
    train += ["--nproc=2", "--no-shuffle", "--lr=2e-2", "--lora-rank=3", "--lora-alpha=7"]
    convert: list[str | Path] = [PROGRAMS / "candle-fsdp-checkpoint", "convert", run, merged]
    for command in (
        [*train, f"--steps={STEPS}", f"--output={adapter}"],
        [*convert, f"--base={base}", "--dtype=f32"],
        [*train, f"--steps={STEPS + 1}", "--resume"],
    ):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    first, *_, ours = (json.loads(line)["loss"] for line in metrics.read_text().splitlines())

    def opened(path: Path) -> Any:
        return load(path, data)

    plain, _, samples = opened(base)
    models = {"PEFT": PeftModel.from_pretrained(plain, adapter), "merged": opened(merged)[0]}
    if data.is_dir():
        models["diffusers"] = opened(base)[0]
        name = "pytorch_lora_weights.safetensors"
        models["diffusers"].load_lora_adapter(adapter, weight_name=name)

        from diffusers import WanPipeline

        parts = dict.fromkeys(["tokenizer", "text_encoder", "vae", "scheduler"])
        pipeline: Any = WanPipeline(**parts, transformer=opened(base)[0])
        pipeline.load_lora_weights(str(adapter))
        models["pipeline"] = pipeline.transformer
    else:
        models["transformers"] = opened(adapter)[0]

    passed = abs(ours / first - 1) > 100 * LIMIT
    for name, model in models.items():
        with torch.no_grad():
            total = sum(float(summed_loss(model, sample, torch.float32)) for sample in samples)
        error = abs(total / sum(map(terms, samples)) / ours - 1)
        print(f"{base.parent.name:14} {name:13} loss {first:.4f} -> {ours:.4f}, off by {error:.1e}")
        passed &= error <= LIMIT
    return bool(passed)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for case, data in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            if not check(FIXTURES / case / "model", FIXTURES / case / data, Path(folder)):
                sys.exit(f"{case}: a loss differs from ours, or training did not change it")


if __name__ == "__main__":
    main()
