"""Fine-tunes two models from the Hub on Parquet and ShareGPT files, against transformers' losses.

`finetune` reads the files, on two ranks and packed. transformers trains on its own rows of the same
texts, in float64: in float32, its gradient norm for GPT-2 is off by 1e-4 after two steps. GPT-2 has
dropout, whose draws differ between the two. So its steps are compared on a copy without dropout,
and the Hub's model by its validation loss, before training and as exported. GPT-2 has no chat
template, and is given one.
"""

import json
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from chats import INSTRUCT, Row, conversations, labelled
from huggingface_hub import snapshot_download
from jobs import OURS
from transformers import AutoModelForCausalLM, AutoTokenizer

GPT2, SEQ_LEN, TOLERANCE = "openai-community/gpt2", 48, 1e-4
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt }}"
)
STEPS, BATCH, RATE = 3, 2, 1e-4
FLAGS = [f"--steps={STEPS}", f"--batch-size={BATCH}", f"--lr={RATE}", "--no-shuffle"]


def cases(folder: Path, tokenizer: Any) -> Iterator[tuple[list[str], list[Row]]]:
    """The flags for each file, and its rows."""
    chats, given = conversations(6, 12), []
    if not tokenizer.chat_template:
        tokenizer.chat_template = TEMPLATE
        (folder / "chat.jinja").write_text(TEMPLATE)
        given = [f"--chat-template={folder / 'chat.jinja'}"]
    rows = [labelled(tokenizer, chat) for chat in chats]
    pq.write_table(pa.table({"messages": chats}), folder / "chats.parquet")
    yield [f"--data={folder / 'chats.parquet'}", *given], rows

    names = {"user": "human", "assistant": "gpt"}
    turns = [[{"from": names[m["role"]], "value": m["content"]} for m in chat] for chat in chats]
    (folder / "sharegpt.json").write_text(json.dumps([{"conversations": own} for own in turns]))
    yield [f"--data={folder / 'sharegpt.json'}", *given], rows

    texts = [" ".join(message["content"] for message in chat) for chat in chats]
    pq.write_table(pa.table({"text": texts}), folder / "texts.parquet")
    ids = [id for text in texts for id in tokenizer(text + tokenizer.eos_token)["input_ids"]]
    parts = [ids[start : start + SEQ_LEN] for start in range(0, len(ids), SEQ_LEN)]
    flags = [f"--data={folder / 'texts.parquet'}", f"--seq-len={SEQ_LEN}"]
    yield flags, [(part, [True] * len(part)) for part in parts]


def train(command: list[str | Path]) -> tuple[list[dict[str, float]], str]:
    """The metrics of each step, and what the run printed."""
    with tempfile.NamedTemporaryFile("r") as metrics:
        command = [*command, *FLAGS, f"--metrics={metrics.name}"]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        return [json.loads(line) for line in metrics], done.stderr


def mean_loss(model: Any, rows: list[Row]) -> Any:
    total = torch.zeros(())
    for ids, counts in rows:
        labels = torch.tensor([id if on else -100 for id, on in zip(ids, counts, strict=True)])
        logits = model(torch.tensor([ids])).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum")
    return total / sum(sum(counts[1:]) for _, counts in rows)


def evaluate(path: str | Path, rows: list[Row]) -> float:
    with torch.no_grad():
        return float(mean_loss(AutoModelForCausalLM.from_pretrained(path).eval(), rows))


def reference(path: str | Path, rows: list[Row]) -> list[dict[str, float]]:
    """The metrics of each step."""
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float64).train()
    optimizer, steps = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True), []
    for start in range(0, STEPS * BATCH, BATCH):
        loss = mean_loss(model, [rows[at % len(rows)] for at in range(start, start + BATCH)])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps.append({"loss": loss.item(), "grad_norm": norm.item()})
    return steps


def compare(what: str, got: list[float], want: list[float]) -> None:
    worst = max(abs(own / theirs - 1) for own, theirs in zip(got, want, strict=True))
    print(f"{what}: {', '.join(f'{own:.4f}' for own in got)}; off by at most {worst:.1e}")
    if not math.isfinite(worst) or worst > TOLERANCE:
        sys.exit(f"transformers has {want}")


def without_dropout(name: str, folder: Path) -> Path:
    files = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
    shutil.copytree(snapshot_download(name, allow_patterns=files), folder)
    config = json.loads((folder / "config.json").read_text())
    config.update(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def check(name: str, folder: Path) -> None:
    model = without_dropout(name, folder / "model") if name == GPT2 else name
    ours = [*OURS, "--nproc=2", "--micro-batch-tokens=256"]
    for flags, rows in cases(folder, AutoTokenizer.from_pretrained(name)):
        what = f"{name} on {Path(flags[0]).name}"
        got, _ = train([*ours, f"--model={model}", *flags])
        want = reference(model, rows)
        for key in ("loss", "grad_norm"):
            compare(f"{what}, {key}", *([step[key] for step in run] for run in (got, want)))
        if model != name:
            held_out, output = flags[0].replace("--data", "--validation-data"), folder / "out"
            saving = [flag for flag in ours if flag != "--no-output"]
            got, printed = train(
                [*saving, f"--model={name}", *flags, held_out, f"--output={output}"]
            )
            start = float(printed.split("validation loss ")[1].split()[0])
            losses = [evaluate(name, rows), evaluate(output, rows)]
            compare(f"{what}, validation", [start, got[-1]["validation_loss"]], losses)
            shutil.rmtree(output)


if __name__ == "__main__":
    for chosen in sys.argv[1:] or [INSTRUCT, GPT2]:
        with tempfile.TemporaryDirectory() as temporary:
            check(chosen, Path(temporary))
