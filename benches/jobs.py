"""The jobs that the benchmarks train, and the measuring of one run."""

import json
import math
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM
from wan_model import save_random
from watch import GIB, PROGRAMS, Peaks, watch, watch_gpus

# Blocks of the 1.3B model, and the latents' frames, height and width. The last is for a GPU.
WAN_JOBS = {"wan": (4, 4, 32, 32), "wan-long": (2, 4, 64, 64), "wan-480p": (30, 21, 60, 104)}
# Qwen3-MoE with 279 million parameters, 201 million of them in experts.
MOE: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 512,
    "norm_topk_prob": True,
}
# The shape of Llama 3.2 1B, which trains on rows of 8,192 tokens. It is for a GPU.
LLAMA_1B: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
SMOLLM2, SMOLLM2_VOCABULARY = "--model=HuggingFaceTB/SmolLM2-135M", 49152
OURS: list[str | Path] = [PROGRAMS / "finetune", "--no-dither", "--no-output"]
PEER: list[str | Path] = [sys.executable, Path(__file__).with_name("peer.py")]
# A later flag overrides an earlier one.
COMMON = [
    "--nproc=2",
    "--param-dtype=f32",
    "--batch-size=2",
    "--steps=4",
    "--lr=1e-5",
    "--no-shuffle",
]


class Run(NamedTuple):
    seconds: float
    gibibytes: float
    rank_gibibytes: float
    sent_gibibytes: float
    loss: float
    grad_norm: float

    @staticmethod
    def median(runs: Sequence["Run"]) -> "Run":
        return Run(*map(median, zip(*runs, strict=True)))

    def check_against(self, peer: "Run", in_bf16: bool) -> None:
        pairs = [(self.loss, peer.loss), (self.grad_norm, peer.grad_norm)]
        if not all(math.isclose(a, b, rel_tol=3e-2 if in_bf16 else 1e-3) for a, b in pairs):
            sys.exit("the losses or gradient norms differ, so the times cannot be compared")


def spread(values: list[float], form: str, unit: str = "") -> str:
    """The median, and the range."""
    return f"{median(values):{form}}{unit} ({min(values):{form}}–{max(values):{form}})"


def prepare(job: str, folder: Path, tiny: bool = False) -> list[str]:
    """Returns its flags. `tiny` cuts Wan and Llama 1B down to what a rehearsal can run."""
    torch.manual_seed(0)
    if job == "llama-1b":
        config = LLAMA_1B | ({"vocab_size": 256, "num_hidden_layers": 1} if tiny else {})
        LlamaForCausalLM(LlamaConfig(**config)).save_pretrained(folder / "model")
        rows = save_rows(folder, config["vocab_size"], 16 if tiny else 8192)
        return [f"--model={folder / 'model'}", rows]
    if job == "moe":
        Qwen3MoeForCausalLM(Qwen3MoeConfig(**MOE)).save_pretrained(folder / "model")
        return [f"--model={folder / 'model'}", save_rows(folder, MOE["vocab_size"], 512)]
    if job == "smollm2":
        return [SMOLLM2, save_rows(folder, SMOLLM2_VOCABULARY, 512)]
    blocks, *size = (1, 1, 8, 8) if tiny else WAN_JOBS[job]
    save_random(folder / "model", blocks, torch.float32)
    return [f"--model={folder / 'model'}", save_clips(folder / "clips", size)]


def save_clips(folder: Path, size: Sequence[int], text_dim: int = 4096) -> str:
    """Two clips with their noise. Returns the flag that names them."""
    folder.mkdir()
    for name, sigma in (("a", 0.25), ("b", 0.75)):
        clip = {key: torch.randn(16, *size) for key in ("latents", "noise")}
        clip.update(sigma=torch.tensor([sigma]), prompt_embeds=torch.randn(512, text_dim))
        save_file(clip, folder / f"{name}.safetensors")
    return f"--data={folder}"


def save_rows(folder: Path, vocabulary: int, tokens: int) -> str:
    """Returns the flag that names them."""
    save_file({"input_ids": torch.randint(vocabulary, (10, tokens))}, folder / "rows.safetensors")
    return f"--data={folder / 'rows.safetensors'}"


def run(
    command: list[str | Path],
    on_gpu: bool = False,
    average: Callable[[list[float]], float] = median,
) -> Run:
    """`average` makes one time of the steps' times."""
    with tempfile.NamedTemporaryFile("r") as metrics:
        command = [*command, f"--metrics={metrics.name}"]
        peaks = Peaks(*[watch_gpus(command)] * 2) if on_gpu else watch(command)
        steps = [json.loads(line) for line in metrics]
    # The first step also takes the memory, and compiles.
    seconds = average([step["seconds"] for step in steps[1:]])
    sent = median(step["sent_bytes"] for step in steps[1:])
    sizes = (peaks.job / GIB, peaks.process / GIB, sent / GIB)
    return Run(seconds, *sizes, steps[-1]["loss"], steps[-1]["grad_norm"])
