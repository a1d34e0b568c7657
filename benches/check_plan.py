"""Compares what `finetune --plan` says with the memory and traffic of the same runs.

Fails if a rank's peak is more than 10% from the plan's, or its bytes a step more than 2%.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file
from watch import PROGRAMS, watch

MIB = 1 << 20
STEPS = 2


class Run(NamedTuple):
    config: dict[str, Any]
    size: tuple[int, ...]
    """A clip's frames, height and width in pixels, or a row's tokens."""
    flags: str


def wan(heads: int, blocks: int, text_dim: int = 4096) -> dict[str, Any]:
    sizes = {"num_attention_heads": heads, "ffn_dim": 512 * heads, "num_layers": blocks}
    return {"_class_name": "WanTransformer3DModel", "text_dim": text_dim, **sizes}


def decoder(width: int, layers: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "num_key_value_heads": 2,
        "vocab_size": vocabulary,
        **more,
    }


EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
SHARED, TILED = "--nproc 2 --sequence-parallel 2", "--offload-activations --token-tiles 1024"
INT8_BASE, MOMENTS = "--lora-rank 16 --base-dtype int8", "--optimizer adamw-8bit"
MANY_CLIPS = "--batch-size 64 --micro-batch-size 64"
RUNS = {
    "wan": Run(wan(8, 4), (1, 256, 256), "--nproc 2 --batch-size 2"),
    "wan-lora": Run(
        wan(8, 12, 512),
        (1, 128, 128),
        "--nproc 2 --batch-size 2 --lora-rank 32 --param-dtype bf16 --activation-checkpointing",
    ),
    "wan-activations": Run(wan(2, 12, 256), (5, 256, 256), "--batch-size 6 --micro-batch-size 6"),
    "llama-hybrid": Run(
        decoder(512, 12, 16000, tie_word_embeddings=True),
        (64,),
        "--nproc 4 --shard-size 2 --batch-size 8 --defer-all-reduce --fp8-communication",
    ),
    "llama-no-sync": Run(
        decoder(512, 12, 16000),
        (128,),
        "--nproc 2 --batch-size 6 --sharding-strategy grad-op --no-sync --ema-decay 0.99",
    ),
    "moe": Run(
        decoder(512, 4, 8000, model_type="qwen3_moe", **EXPERTS),
        (256,),
        "--nproc 2 --batch-size 2 --expert-parallel 2",
    ),
    "sequence": Run(wan(2, 16, 256), (9, 512, 384), f"--batch-size 1 {SHARED}"),
    "tiles": Run(wan(2, 4, 256), (1, 256, 256), f"{MANY_CLIPS} {TILED}"),
    "int8-base": Run(decoder(1024, 24, 4000), (16,), f"--nproc 2 --batch-size 2 {INT8_BASE}"),
    "8-bit-moments": Run(decoder(512, 24, 4000), (16,), f"--nproc 2 --batch-size 2 {MOMENTS}"),
    "all-together": Run(
        wan(4, 6, 256), (1, 256, 256), f"{MANY_CLIPS} {SHARED} {TILED} {INT8_BASE} {MOMENTS}"
    ),
}


def write_data(run: Run, folder: Path) -> tuple[Path, str]:
    """Returns it, and the flag that gives its size to a plan."""
    random = np.random.default_rng(0)
    if len(run.size) == 1:
        rows = folder / "rows.safetensors"
        ids = random.integers(run.config["vocab_size"], size=(16, *run.size))
        save_file({"input_ids": ids}, rows)
        return rows, f"--seq-len={run.size[0]}"
    frames, height, width = run.size
    shapes = {
        "latents": (16, (frames + 3) // 4, height // 8, width // 8),
        "prompt_embeds": (512, run.config["text_dim"]),
    }
    (folder / "clips").mkdir()
    clip = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(clip, folder / "clips" / "clip.safetensors")
    return folder / "clips", f"--clip-size={frames}x{height}x{width}"


def compare(name: str, folder: Path) -> bool:
    run, metrics = RUNS[name], folder / "metrics.jsonl"
    (folder / "config.json").write_text(json.dumps(run.config))
    data, size = write_data(run, folder)
    command = [f"{PROGRAMS}/finetune", f"--model={folder}", "--random-init", *run.flags.split()]
    plan = json.loads(subprocess.check_output([*command, size, "--plan=json"]))
    peak = watch([*command, f"--data={data}", f"--steps={STEPS}", f"--metrics={metrics}"]).process
    sent = json.loads(metrics.read_text().splitlines()[-1])["sent_bytes"]
    planned_peak, planned_sent = plan["peak"]["total"], plan["sent"]["total"]
    print(
        f"{name:16} peak {planned_peak / MIB:6.0f} MiB planned, {peak / MIB:6.0f} measured "
        f"({planned_peak / peak - 1:+.1%})   sent {planned_sent:11} planned, {sent:11} counted",
        flush=True,
    )
    return bool(abs(planned_peak - peak) <= 0.1 * peak and abs(planned_sent - sent) <= 0.02 * sent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", help=f"of {list(RUNS)}; all by default")
    agree = []
    for name in parser.parse_args().runs or RUNS:
        with tempfile.TemporaryDirectory() as folder:
            agree.append(compare(name, Path(folder)))
    sys.exit(0 if all(agree) else 1)


if __name__ == "__main__":
    main()
