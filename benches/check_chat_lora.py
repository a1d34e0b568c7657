"""Teaches base models ChatML through a LoRA with `finetune`, and loads the results in PEFT.

`formats` trains tiny models with rows of tokens, new tokens and whole modules, and compares the
losses that PEFT and transformers give with ours. `ending` trains SmolLM2-135M from the Hub with the
default settings, with and without the rows of the template's tokens, and measures how likely each
result is to end its answers.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from watch import PROGRAMS

TINY = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "chat" / "model"
BASE, END, LIMIT = "HuggingFaceTB/SmolLM2-135M", "<|im_end|>", 1e-5
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
NEW_TOKENS = f"--add-special-tokens=<|im_start|>,{END}"
FORMATS = {
    "rows": ["--lora-tokens=<s>,a,e"],
    "new tokens": [NEW_TOKENS, "--add-tokens=plus", "--lora-dropout=0.1"],
    "whole modules": [NEW_TOKENS, "--lora-modules-to-save=embed_tokens,lm_head,norm"],
}
Chat = list[dict[str, str]]


def write_chats(folder: Path, count: int) -> list[Chat]:
    """Writes `count` short conversations to train on, and returns the 16 that are held out."""
    pairs = [(a, b) for a in range(1, 40) for b in range(1, 40)]
    random.Random(0).shuffle(pairs)
    chats = []
    for at, (a, b) in enumerate(pairs[: count + 16]):
        question, answer = [
            (f"What is {a} plus {b}?", f"It is {a + b}."),
            (f"Which is larger, {a} or {b}?", f"{max(a, b)}"),
            (f"Say {a} and then {b}.", f"{a}, and then {b}!"),
        ][at % 3]
        chats.append(
            [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        )
    for name, part in (("held-out", chats[:16]), ("training", chats[16:])):
        lines = (json.dumps({"messages": chat}) + "\n" for chat in part)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    (folder / "chatml.jinja").write_text(CHATML)
    return chats[:16]


def train(base: str | Path, folder: Path, adapter: Path, flags: list[str]) -> float:
    """Returns the validation loss at the end."""
    metrics = folder / "metrics.jsonl"
    command: list[str | Path] = [PROGRAMS / "finetune", f"--model={base}", f"--output={adapter}"]
    command += [f"--data={folder}/training.jsonl", f"--validation-data={folder}/held-out.jsonl"]
    command += [f"--chat-template={folder}/chatml.jinja", f"--metrics={metrics}"]
    command += ["--micro-batch-tokens=512", "--lora-rank=16", *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return float(json.loads(metrics.read_text().splitlines()[-1])["validation_loss"])


def score(model: Any, tokenizer: Any, chats: list[Chat]) -> tuple[float, float]:
    """The mean loss of the answers' tokens, and the mean probability of ending where they end."""
    losses, endings = [], []
    for chat in chats:
        prompt, ids = (
            tokenizer.apply_chat_template(part, add_generation_prompt=asks)["input_ids"]
            for part, asks in ((chat[:1], True), (chat, False))
        )
        with torch.no_grad():
            logs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        answer = [(ids[at], float(logs[at - 1, ids[at]])) for at in range(len(prompt), len(ids))]
        losses += [-log for _, log in answer]
        endings += [log for token, log in answer if token == tokenizer.convert_tokens_to_ids(END)]
    return sum(losses) / len(losses), float(torch.tensor(endings).exp().mean())


def check_formats(folder: Path) -> bool:
    chats, passed = write_chats(folder, 24), True
    for tied in (True, False):
        base = folder / f"tied-{tied}"
        torch.manual_seed(0)
        config = AutoConfig.from_pretrained(TINY, tie_word_embeddings=tied)
        AutoModelForCausalLM.from_config(config).save_pretrained(base)
        AutoTokenizer.from_pretrained(TINY).save_pretrained(base)
        for case, flags in FORMATS.items():
            adapter, merged = (folder / f"{case}-{tied}-{name}" for name in ("adapter", "merged"))
            ours = train(base, folder, adapter, ["--lr=2e-2", "--nproc=2", *flags])
            merge = [f"--model={base}", f"--lora-init={adapter}", f"--output={merged}"]
            subprocess.run([PROGRAMS / "finetune", "--lora-merge", *merge], check=True)
            models = {
                "PEFT": (AutoPeftModelForCausalLM.from_pretrained(adapter), adapter),
                "merged": (AutoModelForCausalLM.from_pretrained(merged), merged),
            }
            for name, (model, home) in models.items():
                loss, _ = score(model.eval(), AutoTokenizer.from_pretrained(home), chats)
                error = abs(loss / ours - 1)
                print(f"tied {tied!s:5} {case:13} {name:6} loss {ours:.4f}, off by {error:.1e}")
                passed &= error <= LIMIT
    return passed


def check_ending(folder: Path, steps: int) -> bool:
    chats, endings, passed = write_chats(folder, 8 * steps), [], True
    for case, flags in (("default", []), ("frozen", ["--freeze-template-tokens"])):
        ours = train(BASE, folder, folder / case, flags)
        model = AutoPeftModelForCausalLM.from_pretrained(folder / case, dtype=torch.float32)
        loss, ending = score(model.eval(), AutoTokenizer.from_pretrained(folder / case), chats)
        error = abs(loss / ours - 1)
        print(f"{case:7} P({END}) {ending:.3f}, loss {ours:.4f}, off by {error:.1e}", flush=True)
        endings.append(ending)
        passed &= error <= 100 * LIMIT
    return passed and endings[0] > 0.9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["formats", "ending"], help="[default: both]")
    parser.add_argument("--steps", type=int, default=100, help="of `ending`, up to 180")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.part != "ending" and not check_formats(Path(folder)):
            sys.exit("a loss differs from ours")
        if args.part != "formats" and not check_ending(Path(folder), args.steps):
            sys.exit("the default adapter does not end its answers, or PEFT's loss is not ours")


if __name__ == "__main__":
    main()
