"""Times how long an asynchronous save stalls training, beside torch.distributed.checkpoint.

Two ranks hold a Llama's f32 weights and AdamW moments, and save after each step. PyTorch's state
dict is made before its clock starts, and it runs both as it comes and with a stager that it keeps.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaForCausalLM
from watch import PROGRAMS

RANKS = 2
Times = list[list[float]]


def peer_rank(rank: int, args: argparse.Namespace, folder: Path, keeps_stager: bool) -> None:
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // RANKS, 1))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    model: Any = LlamaForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (RANKS,))
    for unit in [*model.model.layers, model]:
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    options = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=False,
    )
    stager = DefaultStager(options) if keeps_stager else None
    times: Times = []
    for step in range(args.saves):
        model(torch.arange(8)[None], use_cache=False).logits.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dist.barrier()
        began = time.perf_counter()
        saving: Any = dcp.async_save(state, checkpoint_id=folder / str(step), async_stager=stager)
        stall = time.perf_counter() - began
        saving.result()
        slowest = torch.tensor([stall, time.perf_counter() - began])
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        times.append(slowest.tolist())
    if rank == 0:
        (folder / "times.json").write_text(json.dumps(times))
    dist.destroy_process_group()


def peer(args: argparse.Namespace, folder: Path, keeps_stager: bool) -> Times:
    torch.multiprocessing.start_processes(
        peer_rank, (args, folder, keeps_stager), RANKS, start_method="fork"
    )
    return list(json.loads((folder / "times.json").read_text()))


def ours(args: argparse.Namespace, folder: Path) -> Times:
    command = [args.program, args.model, folder, str(args.saves)]
    return [json.loads(line) for line in subprocess.check_output(command).splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--saves", type=int, default=5, help="at least 2")
    parser.add_argument("--program", type=Path, default=PROGRAMS / "save-stall")
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    sides = {"candle-fsdp": None, "async_save": False, "async_save, kept stager": True}
    stalls = []
    for name, keeps_stager in sides.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            first, *later = (
                ours(args, folder) if keeps_stager is None else peer(args, folder, keeps_stager)
            )
        stall, whole = map(median, zip(*later, strict=True))
        stalls.append(stall)
        print(f"{name:24} stall {stall:.3f} s (first {first[0]:.3f} s), on disk in {whole:.2f} s")
    if stalls[0] > min(stalls[1:]):
        sys.exit("our stall is the longer one")


if __name__ == "__main__":
    main()
