"""Takes a random pipeline of each variant from mp4 files to a LoRA to an mp4, on two ranks.

Diffusers is then given that LoRA and the same noise, and must draw the same frames.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests/fixtures"))
import record_pipelines as tiny  # noqa: E402

FRAMES, HEIGHT, WIDTH = 9, 32, 64
LIMIT = 1e-3


def run(folder: Path, *words: Any) -> bytes:
    """Runs a program that finds ffmpeg and nothing else, so no Python."""
    with tempfile.TemporaryDirectory() as path:
        Path(path, "ffmpeg").symlink_to(shutil.which("ffmpeg") or sys.exit("ffmpeg is missing"))
        command = list(map(str, words))
        done = subprocess.run(command, cwd=folder, env={"PATH": path}, capture_output=True)
    if done.returncode:
        sys.exit(f"{words} failed:\n{done.stderr.decode()}")
    return done.stdout


def write_videos(folder: Path) -> None:
    folder.mkdir()
    for source, caption in [("testsrc2", "a red cat runs"), ("mandelbrot", "a blue dog sits")]:
        made = f"-f lavfi -i {source}=size=128x64:rate=30 -t 1 -pix_fmt yuv420p {source}.mp4"
        run(folder, "ffmpeg", *made.split())
        (folder / f"{source}.txt").write_text(caption)
    run(folder.parent, "ffmpeg", "-i", folder / "testsrc2.mp4", "-frames:v", 1, "first.png")


def check(variant: str, folder: Path, programs: Path) -> None:
    torch.manual_seed(1)
    tiny.pipeline(variant, tiny.shared_parts()).save_pretrained(folder / "model")
    write_videos(folder / "videos")
    loras = ["high", "low"] if variant.endswith("a14b") else ["lora"]
    for lora in loras:
        flags = f"--model model --data videos --size {WIDTH} {HEIGHT} --frames {FRAMES} --nproc 2"
        flags += f" --lora-rank 4 --lora-alpha 8 --lr 0.02 --steps 6 --batch-size 2 --output {lora}"
        flags += " --cache-dir cache" + f" --expert {lora}" * (lora != "lora")
        flags += " --clean-first-frame 0.5" * (variant == "ti2v")
        run(folder, programs / "finetune", *flags.split())

    pipe: Any = diffusers.DiffusionPipeline.from_pretrained(folder / "model")
    side = pipe.vae_scale_factor_spatial
    noise = torch.randn(pipe.vae.config.z_dim, FRAMES // 4 + 1, HEIGHT // side, WIDTH // side)
    save_file({"noise": noise}, folder / "noise.safetensors")
    image = Image.open(folder / "first.png").convert("RGB") if "i2v" in variant else None
    flags = "--model model --nproc 2 --noise noise.safetensors --steps 8 --guidance 4"
    flags += "".join(f" --lora {lora}" for lora in loras) + " --image first.png" * bool(image)
    for output in ("out.safetensors", "out.mp4"):
        words = [*flags.split(), "--prompt", tiny.PROMPT, "--output", output]
        run(folder, programs / "wan-sample", *words)

    settings = {"prompt": tiny.PROMPT, "num_inference_steps": 8, "guidance_scale": 4.0}
    plain = tiny.draw(pipe, noise, image, **settings)
    for lora in loras:
        name, is_second = "pytorch_lora_weights.safetensors", lora == "low"
        pipe.load_lora_weights(
            folder / lora, lora, weight_name=name, load_into_transformer_2=is_second
        )
    want, got = tiny.draw(pipe, noise, image, **settings), load_file(folder / "out.safetensors")
    latents, frames = (float((got[key] - want[key]).abs().max()) for key in ("latents", "video"))
    effect = float((plain["video"] - want["video"]).abs().max())

    # An mp4 is lossy, and keeps colours at half the size, so brightness is what can be compared.
    raw = run(folder, "ffmpeg", "-i", "out.mp4", "-f", "rawvideo", "-pix_fmt", "gray", "-")
    played = np.frombuffer(raw, np.uint8).reshape(FRAMES, HEIGHT, WIDTH) / 127.5 - 1
    brightness = np.tensordot([0.2126, 0.7152, 0.0722], want["video"].numpy(), 1)
    in_mp4 = float(np.abs(played - brightness).mean())
    print(
        f"{variant}: latents differ by at most {latents:.1e} and frames by {frames:.1e}, "
        f"where the LoRA makes {effect:.2f}; the mp4 differs by {in_mp4:.3f} on average"
    )
    assert max(latents, frames) < LIMIT and effect > 50 * LIMIT and in_mp4 < 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=tiny.VARIANTS)
    parser.add_argument("--programs", type=Path, default=ROOT / "target/release")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for variant in args.variants:
        with tempfile.TemporaryDirectory() as folder:
            check(variant, Path(folder), args.programs.resolve())


if __name__ == "__main__":
    main()
