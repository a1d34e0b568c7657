"""Estimates a step of Wan 1.3B at 480p on one H100, from the work that the stand-ins count.

The real step is too large for a CPU. So it trains one and two blocks of the real width on three
short clips, and extends the counts to 30 blocks and 32,760 tokens. Flags go to `finetune`.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from array import array
from collections import Counter
from math import prod
from pathlib import Path

ON_STAND_IN = Path(__file__).resolve().parents[1] / ".ci" / "on-stand-in"
BLOCKS, TOKENS = 30, 32_760
# The first step also makes the optimizer's state, and the process ends before the last has run.
TOKENS_BY_STEP = [128, 128, 256, 384, 4]
# Each count, its unit, and how many of those an H100 is assumed to get through in a second.
RATES = {
    "attention, forward": ("operations", 570e12),
    "attention, backward": ("operations", 470e12),
    "matrix products": ("operations", 700e12),
    "other kernels": ("bytes", 2.4e12),
    "launches": ("launches", 1 / 5e-6),
}


def save_clip(path: Path, tokens: int) -> None:
    header, data = {}, b""
    for name, shape in {"latents": [16, 1, 4, tokens], "prompt_embeds": [512, 4096]}.items():
        values = array("f", (random.random() for _ in range(prod(shape)))).tobytes()
        offsets = [len(data), len(data) + len(values)]
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def count_steps(folder: Path, blocks: int) -> list[Counter[str]]:
    """The work of each step but the first and the last."""
    model = folder / f"{blocks}-blocks"
    model.mkdir()
    config = {"num_layers": blocks, "num_attention_heads": 12, "ffn_dim": 8960}
    (model / "config.json").write_text(
        json.dumps(config | {"_class_name": "WanTransformer3DModel"})
    )
    flags = f"--device=cuda --random-init --batch-size=1 --no-shuffle --steps={len(TOKENS_BY_STEP)}"
    command = [str(ON_STAND_IN), "finetune", f"--model={model}", f"--data={folder / 'clips'}"]
    traced = {**os.environ, "STAND_IN_TRACE": str(model)}
    subprocess.run(command + flags.split() + sys.argv[1:], env=traced, check=True)

    events = map(json.loads, (model / "rank-0.jsonl").read_text().splitlines())
    queued = sorted((event for event in events if "number" in event), key=lambda e: e["number"])
    steps: list[Counter[str]] = [Counter()]
    has_stepped = False
    for event in queued:
        # A step starts with the upload of its clip.
        if has_stepped and event["kind"] == "upload":
            steps.append(Counter())
            has_stepped = False
        has_stepped |= "adamw" in event["name"]
        if event["kind"] in ("attention", "product", "kernel", "copy", "fill"):
            named = {"attention": f"attention, {event['name']}", "product": "matrix products"}
            row = named.get(event["kind"], "other kernels")
            steps[-1].update({row: event[RATES[row][0]], "launches": 1})
    return steps[1 : len(TOKENS_BY_STEP) - 1]


def extend(steps: list[Counter[str]], row: str) -> float:
    """Lagrange's polynomial at TOKENS: a parabola for attention, and a line for other work."""
    degree = 2 if row.startswith("attention") else 0 if row == "launches" else 1
    points = list(zip(TOKENS_BY_STEP[1:-1], steps, strict=True))[-degree - 1 :]
    return sum(
        step[row]
        * prod((TOKENS - other) / (tokens - other) for other, _ in points if other != tokens)
        for tokens, step in points
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "clips").mkdir()
        for step, tokens in enumerate(TOKENS_BY_STEP):
            save_clip(Path(folder, "clips", f"{step}.safetensors"), tokens)
        one, two = (count_steps(Path(folder), blocks) for blocks in (1, 2))
    total = 0.0
    for row, (unit, rate) in RATES.items():
        count = extend(one, row) + (BLOCKS - 1) * (extend(two, row) - extend(one, row))
        total += count / rate
        print(f"{row:20} {count:10.3g} {unit:10} at {rate:8.3g} a second: {count / rate:.2f} s")
    print(f"an estimated {total:.2f} s a step")


if __name__ == "__main__":
    main()
