"""`finetune` on PyTorch, for comparison: FSDP2, or with --unsharded one plain process.

It takes the flags of `finetune` that the fixtures and the benchmark use. Clips must hold their
noise and sigma, and samples are taken in order.
"""

import argparse
import fnmatch
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils.rnn import pad_sequence

Sample = dict[str, torch.Tensor]
IGNORED = -100


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    for flag in ("--data", "--metrics"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--output", type=Path, help="needs --unsharded")
    for flag, count in (("--nproc", 1), ("--steps", 1), ("--batch-size", 8)):
        parser.add_argument(flag, type=int, default=count)
    parser.add_argument("--micro-batch-size", type=int, default=1, help="rows, which are padded")
    rates = {"--lr": 2e-5, "--weight-decay": 0.0, "--adam-eps": 1e-8, "--max-grad-norm": 1.0}
    for flag, value in rates.items():
        parser.add_argument(flag, type=float, default=value)
    parser.add_argument("--lr-schedule", choices=["constant", "linear", "cosine"])
    parser.add_argument("--warmup-steps", type=int, default=0)
    parser.add_argument("--param-group", action="append", default=[])
    parser.add_argument("--adapter", type=Path, help="trains this PEFT adapter; needs --unsharded")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--param-dtype", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--no-shuffle", action="store_true", required=True)
    parser.add_argument("--widen-products", action="store_true", help="for bf16 on older CPUs")
    for flag in ("--activation-checkpointing", "--compile", "--unsharded"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()
    if args.unsharded:
        args.nproc = 1
    if args.unsharded and args.param_dtype != "f32":
        parser.error("mixed precision comes from FSDP2, so --unsharded is f32")
    if (args.output or args.adapter) and not args.unsharded:
        parser.error("--output and --adapter need --unsharded")
    if args.batch_size % args.nproc:
        parser.error("FSDP2 needs every rank to have a sample: --nproc must divide --batch-size")
    return args


def load(
    path: Path, data: Path, *, checkpointing: bool = False, compiled: bool = False
) -> tuple[Any, list[torch.nn.Module], list[Sample]]:
    """The model, its units from the inside out, and the samples."""
    model: Any
    if data.is_dir():
        from diffusers import WanTransformer3DModel

        model = WanTransformer3DModel.from_pretrained(path)
        if checkpointing:
            model.enable_gradient_checkpointing()
        nested = [unit for b in model.blocks for unit in (b.attn1, b.attn2, b.ffn, b)]
        # A unit inside a block would cut its compiled graph.
        units = list(model.blocks) if compiled else nested
        return model, units, [load_file(path) for path in sorted(data.glob("*.safetensors"))]

    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    table = load_file(data)
    table.setdefault("labels", table["input_ids"])
    rows = [{key: table[key][row] for key in table} for row in range(len(table["labels"]))]
    for row in rows if "attention_mask" in table else []:
        is_token = row.pop("attention_mask").bool()
        row.update({key: values[is_token] for key, values in row.items()})
    return model, list(model.model.layers), rows


def widen_products() -> None:
    """Linear layers round as bf16 ones do, at the speed of f32, which may be many times theirs."""
    linear = torch.nn.functional.linear

    def widened(x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
        return linear(x.float(), weight.float(), bias if bias is None else bias.float()).to(x.dtype)

    vars(torch.nn.functional)["linear"] = widened


def terms(sample: Sample) -> int:
    """How many of the terms that the loss is a mean of are this sample's."""
    return int(sample["labels"][1:].ne(IGNORED).sum()) if "labels" in sample else 1


def padded(samples: list[Sample]) -> Sample:
    """Rows as one table, which is padded to the longest. A single sample stays as it is."""
    if len(samples) == 1:
        return samples[0]
    return {
        key: pad_sequence([row[key] for row in samples], batch_first=True, padding_value=filler)
        for key, filler in (("input_ids", 0), ("labels", IGNORED))
    }


def summed_loss(model: Any, sample: Sample, dtype: torch.dtype) -> torch.Tensor:
    if "labels" in sample:
        # Causal attention hides padding at the end, and is faster without a mask.
        ids, labels = (torch.atleast_2d(sample[key]) for key in ("input_ids", "labels"))
        logits = model(ids, use_cache=False).logits
        # The labels are shifted, and not the logits, which would have to be copied.
        targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
        flat = logits.flatten(0, 1).float()
        return torch.nn.functional.cross_entropy(flat, targets, reduction="sum")
    latents, noise, sigma = sample["latents"], sample["noise"], sample["sigma"]
    inputs = (latents * (1 - sigma) + noise * sigma)[None].to(dtype)
    flow = model(inputs, 1000 * sigma, sample["prompt_embeds"][None].to(dtype)).sample[0]
    return torch.nn.functional.mse_loss(flow.float(), noise - latents)


def make_optimizer(model: Any, args: argparse.Namespace) -> tuple[torch.optim.AdamW, Any]:
    """The optimizer, and its schedule if there is one."""
    left = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    groups: list[dict[str, Any]] = []
    for text in [*args.param_group, "*"]:
        pattern, *settings = text.split(",")
        pairs = (setting.split("=") for setting in settings)
        groups.append({key.replace("-", "_"): float(value) for key, value in pairs})
        groups[-1]["params"] = [left.pop(name) for name in fnmatch.filter(left, pattern)]
    optimizer = torch.optim.AdamW(
        groups, args.lr, eps=args.adam_eps, weight_decay=args.weight_decay, fused=True
    )
    if not args.lr_schedule:
        return optimizer, None

    from transformers import get_scheduler

    name = args.lr_schedule.replace("constant", "constant_with_warmup")
    return optimizer, get_scheduler(name, optimizer, args.warmup_steps, args.steps)


def bytes_written() -> int:
    """By this process, which for gloo is what it has sent. NCCL's traffic does not show here."""
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["wchar"])


def describe_gpu_run(dtype: torch.dtype) -> str:
    """The versions, and the kernel that PyTorch picks for a long attention."""
    q = torch.empty(1, 12, 8192, 128, dtype=dtype, device="cuda", requires_grad=True)
    attention = torch.nn.attention.SDPBackend(torch._fused_sdp_choice(q, q, q)).name
    return f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}, {attention}"


def run_rank(rank: int, args: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // args.nproc, 1))
    if args.device == "cuda":
        torch.cuda.set_device(rank)
    backend = {"cpu": "gloo", "cuda": "nccl"}[args.device]
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=args.nproc)
    model, units, samples = load(
        args.model, args.data, checkpointing=args.activation_checkpointing, compiled=args.compile
    )
    dtype = torch.bfloat16 if args.param_dtype == "bf16" else torch.float32
    if args.device == "cuda" and rank == 0:
        print(describe_gpu_run(dtype))
    if args.widen_products:
        widen_products()
    if args.adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, args.adapter, is_trainable=True)
    for unit in units if args.compile else []:
        unit.compile()
    if args.unsharded:
        model.to(args.device)
    else:
        mesh = init_device_mesh(args.device, (args.nproc,))
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for unit in [*units, model]:
            fully_shard(unit, mesh=mesh, mp_policy=policy)
    model.train()
    optimizer, schedule = make_optimizer(model, args)
    for step in range(args.steps):
        began, loss = time.perf_counter(), torch.zeros((), dtype=torch.float64, device=args.device)
        written = bytes_written()
        positions = range(step * args.batch_size, (step + 1) * args.batch_size)
        batch = [samples[position % len(samples)] for position in positions]
        count = sum(terms(sample) for sample in batch)
        share, size = batch[rank :: args.nproc], args.micro_batch_size
        for sample in (padded(share[at : at + size]) for at in range(0, len(share), size)):
            own = summed_loss(model, {k: v.to(args.device) for k, v in sample.items()}, dtype)
            (own * (args.nproc / count)).backward()
            loss += own.detach().double() / count
        norm: Any = torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()
        dist.all_reduce(loss)
        line = {
            "step": step + 1,
            "loss": float(loss),
            "grad_norm": float(norm if args.unsharded else norm.full_tensor()),
            "seconds": time.perf_counter() - began,
            "sent_bytes": bytes_written() - written,
        }
        if rank == 0:
            with args.metrics.open("a") as metrics:
                metrics.write(json.dumps(line) + "\n")
    if args.output:
        model.save_pretrained(args.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    parsed = options()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run_rank, (parsed, f"{folder}/store"), parsed.nproc, start_method="fork"
        )
