"""The peak memory and the time of `finetune` on large texts, with a model too small to matter.

Each size is saved as many lines of JSON, as one .txt, as one line of JSON, and as short prompts
with completions. Each file is trained on for one step, twice: the first run tokenises it, and the
second finds it in the cache. The tokenizer looks words up whole, which is quick; --tokenizer takes
a real tokenizer.json.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from watch import PROGRAMS, watch

MB, MIB = 10**6, 1 << 20
WORDS = (Path(__file__).resolve().parents[1] / "examples/data/chandlery.txt").read_text().split()


def save_model(folder: Path, given: Path | None) -> None:
    words = {word: at for at, word in enumerate(dict.fromkeys(["?", "</s>", *WORDS]))}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "?"}
    own = {"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    tokenizer: dict[str, Any] = json.loads(given.read_text()) if given else own
    config = {
        "model_type": "llama",
        "vocab_size": len(tokenizer["model"]["vocab"]) + len(tokenizer.get("added_tokens", [])),
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "eos_token_id": 1,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def save_data(path: Path, size: int) -> None:
    """The file's name says its form."""
    source = random.Random(0)
    texts = [" ".join(source.choices(WORDS, k=source.randrange(50, 500))) for _ in range(500)]
    pairs = ({"prompt": text[:100], "completion": text[100:200]} for text in texts)
    start, block, end = {
        "pairs.jsonl": ("", "".join(json.dumps(pair) + "\n" for pair in pairs), ""),
        "lines.jsonl": ("", "".join(json.dumps({"text": text}) + "\n" for text in texts), ""),
        "document.txt": ("", "\n".join(texts), ""),
        "document.json": ('{"text": "', json.dumps("\n".join(texts))[1:-1], '"}'),
    }[path.name]
    with path.open("w", encoding="utf-8") as file:
        file.writelines([start, *[block] * max(round(size / len(block)), 1), end])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--tokenizer", type=Path)
    args = parser.parse_args()
    print("| Data | MB | Run | Seconds | Job, MiB | Largest rank, MiB |\n|" + " --- |" * 6)
    for name in ("lines.jsonl", "document.txt", "document.json", "pairs.jsonl"):
        for megabytes in args.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                model, data, cache = (Path(folder, end) for end in ("model", name, "cache"))
                save_model(model, args.tokenizer)
                save_data(data, megabytes * MB)
                flags = [f"--model={model}", f"--data={data}", f"--cache-dir={cache}"]
                flags += ["--random-init", "--no-output", "--steps=1", f"--nproc={args.nproc}"]
                for run in ("first", "cached"):
                    began = time.perf_counter()
                    peaks = watch([PROGRAMS / "finetune", *flags], interval=0.01)
                    print(
                        f"| `{name}` | {megabytes} | {run} | {time.perf_counter() - began:.1f} "
                        f"| {peaks.job / MIB:.0f} | {peaks.process / MIB:.0f} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
