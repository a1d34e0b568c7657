"""Made-up conversations of mixed lengths, and the rows that transformers makes of them."""

import random
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

Chat = list[dict[str, str]]
# Token ids, and for each whether it counts in the loss.
Row = tuple[list[int], list[bool]]
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = (Path(__file__).resolve().parents[1] / "examples/data/chandlery.txt").read_text().split()


def passage(source: random.Random, words: int) -> str:
    start = source.randrange(len(WORDS))
    return " ".join(WORDS[(start + at) % len(WORDS)] for at in range(max(words, 1)))


def conversations(count: int, median_words: int) -> list[Chat]:
    """Each has one or two exchanges. Lengths are log-normal, up to eight times the median."""
    source, chats = random.Random(0), []
    for _ in range(count):
        exchanges = source.choice([1, 2])
        words = median_words * min(source.lognormvariate(0, 0.9), 8) / exchanges
        turns = [("user", 0.25), ("assistant", 0.75)] * exchanges
        chats.append([{"role": r, "content": passage(source, int(words * p))} for r, p in turns])
    return chats


def labelled(tokenizer: Any, chat: Chat) -> Row:
    """An answer is what its message adds to the prompt for it."""

    def ids(messages: Chat, prompt: bool) -> list[int]:
        row = tokenizer.apply_chat_template(messages, add_generation_prompt=prompt)
        return list(row["input_ids"])

    whole = ids(chat, False)
    counts = [False] * len(whole)
    for at in (at for at, message in enumerate(chat) if message["role"] == "assistant"):
        start, end = len(ids(chat[:at], True)), len(ids(chat[: at + 1], False))
        counts[start:end] = [True] * (end - start)
    return whole, counts


def save_padded(rows: list[Row], path: Path) -> None:
    def table(values: list[list[int]], filler: int) -> torch.Tensor:
        tensors = [torch.tensor(row) for row in values]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)

    labels = [[id if on else -100 for id, on in zip(*row, strict=True)] for row in rows]
    columns = {
        "input_ids": table([ids for ids, _ in rows], 0),
        "labels": table(labels, -100),
        "attention_mask": table([[1] * len(ids) for ids, _ in rows], 0),
    }
    save_file(columns, path)
