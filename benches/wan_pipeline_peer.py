"""diffusers' side of wan_pipeline.py, with the arguments and the files of `wan-pipeline`."""

import sys
import time
from collections.abc import Callable

import torch
from diffusers import (
    AutoencoderKLWan,
    FlowMatchEulerDiscreteScheduler,
    WanPipeline,
    WanTransformer3DModel,
)
from safetensors.torch import load_file, save_file


def sampler(model: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """One step with guidance, from text that is encoded already."""
    pipe = WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=None,
        scheduler=FlowMatchEulerDiscreteScheduler(),
        transformer=WanTransformer3DModel.from_pretrained(model),
    )
    pipe.set_progress_bar_config(disable=True)
    texts = {
        name: torch.nn.functional.pad(text, (0, 0, 0, 512 - len(text)))[None]
        for name, text in load_file(f"{model}/texts.safetensors").items()
    }
    return lambda noise: pipe(
        prompt_embeds=texts["text"],
        negative_prompt_embeds=texts["negative"],
        latents=noise[None],
        num_inference_steps=1,
        guidance_scale=5.0,
        output_type="latent",
    ).frames[0]


def load(job: str, model: str) -> Callable[[torch.Tensor], torch.Tensor]:
    if job == "sample":
        return sampler(model)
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


def main() -> None:
    name, model, input_file, output_file = sys.argv[1:]
    job, inputs = load(name, model), load_file(input_file)
    job(inputs["warm_up"])
    start = time.perf_counter()
    result = job(inputs["timed"])
    seconds = torch.tensor(time.perf_counter() - start)
    save_file({"result": result.contiguous(), "seconds": seconds}, output_file)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
