"""Loads the whole Wan 1.3B as f32 over four ranks, and compares its forward pass with diffusers'.

Fails if a rank's private memory passes 2 GiB, or the result is off by more than 1e-4.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file, save_file
from wan_model import BLOCKS, save_random
from watch import GIB, PROGRAMS, watch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a folder; random bf16 weights by default")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as scratch:
        clip_file, result_file = Path(scratch, "clip.safetensors"), Path(scratch, "y.safetensors")
        if model is None:
            model = Path(scratch, "model")
            save_random(model, BLOCKS, torch.bfloat16)
        clip = {
            "latents": torch.randn(1, 16, 3, 12, 20),
            "timestep": torch.tensor([837.25]),
            "prompt_embeds": torch.randn(1, 77, 4096),
        }
        save_file(clip, clip_file)
        files = [f"--model={model}", f"--input={clip_file}", f"--output={result_file}"]
        peak = watch([PROGRAMS / "load-hub", "--nproc=4", *files]).process / GIB
        with torch.no_grad():
            want = WanTransformer3DModel.from_pretrained(model).float()(*clip.values()).sample
        error = float((load_file(result_file)["prediction"] - want).norm() / want.norm())
    print(f"most private memory of a rank, loading and running: {peak:.2f} GiB")
    print(f"relative L2 error against diffusers: {error:.1e}")
    sys.exit(0 if peak <= 2 and error <= 1e-4 else 1)


if __name__ == "__main__":
    main()
