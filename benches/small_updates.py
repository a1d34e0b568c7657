"""Measures how much of a short fine-tune's gain survives bf16, in the export and in training.

SmolLM2-135M trains on three quarters of a fixed text. The gain is the fall in its loss on the
rest, which transformers computes in f32 from the saved files.
"""

import subprocess
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaForCausalLM
from watch import PROGRAMS

MODEL = "HuggingFaceTB/SmolLM2-135M"
# The manual of one commit, so that the figures do not move when a page is edited.
PRINT_TEXT = ["git", "grep", "-h", "", "ab5e623", "--", "docs/*.md"]
TOKENS, HELD_OUT_ROWS = 64, 32
JOBS = {
    "20 steps": ["--steps=20"],
    "150 steps": ["--steps=150"],
    "20 steps of LoRA, merged": ["--steps=20", "--lora-rank=16", "--lora-merge"],
}


def loss(model: str | Path, rows: torch.Tensor, stored: torch.dtype = torch.float32) -> float:
    """With the weights rounded to the nearest of `stored`."""
    llama = LlamaForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        for weight in llama.parameters():
            weight.copy_(weight.to(stored))
        return float(llama(rows, labels=rows).loss)


def train(text: Path, output: Path, flags: list[str]) -> None:
    command: list[str | Path] = [PROGRAMS / "finetune", f"--model={MODEL}", "--nproc=2"]
    command += ["--data", text, f"--seq-len={TOKENS}", "--batch-size=2", "--output", output]
    subprocess.run([*command, *flags], check=True, stderr=subprocess.DEVNULL)


def main() -> None:
    whole = subprocess.check_output(PRINT_TEXT, cwd=Path(__file__).parents[1], text=True)
    cut = len(whole) * 3 // 4
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(whole[cut:]).input_ids)
    rows = ids[: len(ids) // TOKENS * TOKENS].view(-1, TOKENS)
    rows = rows[:: len(rows) // HELD_OUT_ROWS][:HELD_OUT_ROWS]
    before = loss(MODEL, rows)
    print(f"held-out loss before training: {before:.4f}")
    for name, flags in JOBS.items():
        with tempfile.TemporaryDirectory() as temporary:
            text, saved, exact, run = (Path(temporary, end) for end in ["a.txt", "b", "c", "d"])
            text.write_text(whole[:cut])
            train(text, saved, [*flags, f"--checkpoint-dir={run}"])
            convert: list[str | Path] = [PROGRAMS / "candle-fsdp-checkpoint", "convert", run, exact]
            subprocess.run([*convert, "--dtype=f32", f"--base={MODEL}"], check=True)
            gain = before - loss(exact, rows)
            after = {"default export": loss(saved, rows)}
            after["rounded to the nearest"] = loss(exact, rows, torch.bfloat16)
            for extra in [[], ["--no-dither"]] if name == "20 steps" else []:
                in_bf16 = ["--param-dtype=bf16", *extra]
                train(text, saved, [*flags, *in_bf16, "--save-dtype=f32", "--overwrite"])
                # These are the weights that the run itself computes with.
                after[" ".join(in_bf16)] = loss(saved, rows, torch.bfloat16)
            shares = [f"{how} {(before - value) / gain:.1%}" for how, value in after.items()]
            print(f"{name}: a gain of {gain:.4f} in f32; {', '.join(shares)}", flush=True)


if __name__ == "__main__":
    main()
