"""diffusers' side of wan_pipeline.py, with the arguments and the files of `wan-pipeline`."""

import sys
import time
from collections.abc import Callable

import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import load_file, save_file


def load(job: str, model: str) -> Callable[[torch.Tensor], torch.Tensor]:
    vae = AutoencoderKLWan.from_pretrained(model)
    mean, deviation = (
        torch.tensor(values).view(-1, 1, 1, 1)
        for values in (vae.config.latents_mean, vae.config.latents_std)
    )
    if job == "encode":
        vae.decoder = None
        return lambda clip: (vae.encode(clip[None]).latent_dist.mode()[0] - mean) / deviation
    vae.encoder = None
    return lambda latents: vae.decode(latents[None] * deviation + mean).sample[0]


@torch.inference_mode()
def main() -> None:
    name, model, input_file, output_file = sys.argv[1:]
    job, inputs = load(name, model), load_file(input_file)
    job(inputs["warm_up"])
    start = time.perf_counter()
    result = job(inputs["timed"])
    seconds = torch.tensor(time.perf_counter() - start)
    save_file({"result": result.contiguous(), "seconds": seconds}, output_file)


if __name__ == "__main__":
    main()
