"""How the cost of `finetune` grows: with ranks, tokens, LoRA and shared clips, and at full size."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from jobs import (
    COMMON,
    OURS,
    SMOLLM2,
    SMOLLM2_VOCABULARY,
    Run,
    prepare,
    run,
    save_clips,
    save_rows,
    spread,
)
from wan_model import BLOCKS, save_random
from watch import GIB, watch

SMOLLM2_PARAMETERS = 134_515_008
# A quarter of the 1.3B model's width.
NARROW_WAN = {
    "_class_name": "WanTransformer3DModel",
    "num_attention_heads": 3,
    "ffn_dim": 2240,
    "text_dim": 1024,
}


def ranks(folder: Path) -> None:
    """SmolLM2-135M on the same batch of eight rows of 256 tokens."""
    flags = [SMOLLM2, save_rows(folder, SMOLLM2_VOCABULARY, 256), *COMMON, "--batch-size=8"]
    for count in (1, 2, 8, 4):
        result = run([*OURS, *flags, "--steps=3", f"--nproc={count}"])
        state = 16 * SMOLLM2_PARAMETERS / count / GIB
        print(
            f"{count} ranks: {result.seconds:.1f} s a step, {result.rank_gibibytes:.2f} GiB a rank"
            f" of which {state:.2f} is 16 bytes a parameter"
        )


def size(folder: Path) -> None:
    """A narrow Wan, then with ten times the blocks, then with ten times the tokens."""
    for blocks, frames in ((3, 2), (30, 2), (3, 20)):
        (folder / "config.json").write_text(json.dumps(NARROW_WAN | {"num_layers": blocks}))
        clips = save_clips(folder / f"{blocks}-{frames}", (frames, 32, 32), text_dim=1024)
        result = run([*OURS, f"--model={folder}", "--random-init", clips, *COMMON, "--steps=3"])
        print(
            f"{blocks} blocks, {frames * 256} tokens: {result.seconds:.2f} s a step, "
            f"{result.rank_gibibytes:.2f} GiB a rank"
        )


def sequence(folder: Path) -> None:
    """Two blocks of Wan 1.3B on one clip: on one rank with one core, and shared among several."""
    for frames in (4, 8):
        share_a_clip(folder, frames)


def share_a_clip(folder: Path, frames: int) -> None:
    save_random(folder / "model", 2, torch.float32)
    flags = [f"--model={folder / 'model'}", save_clips(folder / f"{frames}", (frames, 64, 64))]
    flags += [*COMMON, "--batch-size=1", "--steps=2"]
    print(f"{frames * 1024} tokens")

    def shared_by(count: int) -> Run:
        mesh = [f"--nproc={count}", f"--sequence-parallel={count}"]
        return run(["env", "RAYON_NUM_THREADS=1", *OURS, *flags, *mesh])

    rounds = [(shared_by(1), shared_by(2)) for _ in range(3)]
    alone, four = rounds[0][0], shared_by(4)
    for other in (rounds[0][1], four):
        other.check_against(alone, in_bf16=False)
    speed = spread([one.seconds / two.seconds for one, two in rounds], ".2f", "×")
    print(f"one rank takes {spread([one.seconds for one, _ in rounds], '.1f', ' s')} a step")
    print(f"two ranks have {speed} its speed")
    share = four.rank_gibibytes / alone.rank_gibibytes
    print(f"a rank of four peaks at {share:.2f}× its {alone.rank_gibibytes:.2f} GiB")


def lora(folder: Path) -> None:
    """The `wan` job in full and with LoRA of rank 32."""
    flags = [*prepare("wan", folder), *COMMON, "--steps=3"]
    full, adapted = run([*OURS, *flags]), run([*OURS, *flags, "--lora-rank=32"])
    for name, result in (("full", full), ("LoRA", adapted)):
        print(f"{name}: {result.seconds:.1f} s a step, {result.gibibytes:.2f} GiB")
    print(f"LoRA takes {adapted.seconds / full.seconds:.2f} of the time")
    time_start(folder / "model", flags)


def whole(folder: Path) -> None:
    """All of Wan 1.3B, stored in bf16, with LoRA and activation checkpointing, on 512 tokens."""
    save_random(folder / "model", BLOCKS, torch.bfloat16)
    flags = [f"--model={folder / 'model'}", save_clips(folder / "clips", (2, 32, 32)), *COMMON]
    flags += ["--lora-rank=32", "--activation-checkpointing", "--lr=1e-4"]
    result = run([*OURS, *flags, "--steps=3"])
    print(f"{result.seconds:.1f} s a step, {result.gibibytes:.2f} GiB, last loss {result.loss:.4f}")
    time_start(folder / "model", flags)


def time_start(model: Path, flags: list[str]) -> None:
    """A run of no steps, beside reading the weights from the page cache into memory."""
    began = time.perf_counter()
    contents = [file.read_bytes() for file in model.glob("*.safetensors")]
    reading, length = time.perf_counter() - began, sum(map(len, contents))
    del contents
    began = time.perf_counter()
    watch([*OURS, *flags, "--steps=0"])
    starting = time.perf_counter() - began
    print(f"ready in {starting:.1f} s; {length / GIB:.2f} GiB are read in {reading:.1f} s")


def main() -> None:
    parts = {part.__name__: part for part in (ranks, size, sequence, lora, whole)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        print(parts[name].__doc__)
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
