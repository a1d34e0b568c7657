"""Wan 2.1's 1.3B transformer with random weights, saved by diffusers."""

from pathlib import Path

import torch
from diffusers import WanTransformer3DModel

BLOCKS = 30


def save_random(folder: Path, blocks: int, dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    model = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=blocks)
    torch.nn.Module.to(model, dtype)
    model.save_pretrained(folder, max_shard_size="1GB")
