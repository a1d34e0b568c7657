"""The other side of kernels.py: the same jobs in PyTorch, oneDNN, OpenBLAS and BLIS, in seconds."""

import ctypes
import ctypes.util
import math
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

Job = Callable[[], object]
RANKS = 2
COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
# Which of the forms' two operands are stored as their transposes.
TRANSPOSED = {"y": (False, True), "dx": (False, False), "dw": (True, False)}
SLOWEST_PRODUCT = 1.0
LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max


def keep_freed_memory() -> None:
    """As our allocator does. Otherwise every large output would be timed with its page faults."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def load_blis(path: str | None) -> ctypes.CDLL | None:
    path = path or ctypes.util.find_library("blis")
    return ctypes.CDLL(path) if path else None


def versions(blis: ctypes.CDLL | None) -> str:
    blas = numpy.show_config(mode="dicts")["Build Dependencies"]["blas"]
    found = f"PyTorch {torch.__version__}, numpy's {blas['name']} {blas['version']}"
    if not blis:
        return f"{found}, no BLIS"
    blis.bli_info_get_version_str.restype = ctypes.c_char_p
    return f"{found}, BLIS {blis.bli_info_get_version_str().decode()}"


def seconds_of(job: Job) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.15:
        began = time.perf_counter()
        job()
        times.append(time.perf_counter() - began)
    return median(times)


def is_too_slow(a: Tensor, b: Tensor) -> bool:
    """On a CPU without bf16 instructions, one of PyTorch's bf16 products can take a minute."""
    rows = len(a) // 32
    return seconds_of(partial(torch.mm, a[:rows], b)) * len(a) / rows > SLOWEST_PRODUCT


def noise(*sizes: int) -> Tensor:
    return torch.empty(sizes).uniform_(-1, 1)


def matmul(name: str, sizes: list[int], blis: ctypes.CDLL | None) -> dict[str, float]:
    _, form, dtype = name.split("_")
    tokens, inputs, outputs = sizes
    shapes = {
        "y": [(tokens, inputs), (outputs, inputs)],
        "dx": [(tokens, outputs), (outputs, inputs)],
        "dw": [(tokens, outputs), (tokens, inputs)],
    }
    stored = [
        noise(*shape).to(torch.bfloat16 if dtype == "bf16" else torch.float32)
        for shape in shapes[form]
    ]
    a, b = (x.t() if t else x for x, t in zip(stored, TRANSPOSED[form], strict=True))
    if dtype == "bf16" and is_too_slow(a, b):
        return {"PyTorch": math.inf}
    out = a.new_zeros(a.shape[0], b.shape[1])
    jobs: dict[str, Job] = {"PyTorch": lambda: torch.mm(a, b, out=out)}
    if dtype == "f32":
        if torch.backends.mkldnn.is_available():
            jobs["oneDNN"] = in_onednn(form, stored, sizes)
        jobs["OpenBLAS"] = partial(numpy.matmul, a.numpy(), b.numpy(), out=out.numpy())
        if blis:
            jobs["BLIS"] = in_blis(blis, a, b, out)
    # Two rows show that a library computes the product that it is timed for.
    want, seconds = a[[0, -1]].float() @ b.float(), {}
    for library, job in jobs.items():
        out.zero_()
        seconds[library] = seconds_of(job)
        got: Any = job() if library == "oneDNN" else out
        error = (got.to_dense()[[0, -1]] - want).norm() / want.norm()
        if not error < (1e-2 if dtype == "bf16" else 1e-4):
            raise RuntimeError(f"{library} gives another product for {name} of {sizes}")
    return seconds


def in_onednn(form: str, stored: list[Tensor], sizes: list[int]) -> Job:
    """PyTorch's linear layer for oneDNN's own tensors. Making those is not timed."""
    (tokens, inputs, outputs), aten = sizes, torch.ops.aten
    first = stored[0].to_mkldnn()
    if form == "y":
        return partial(aten.mkldnn_linear, first, stored[1].to_mkldnn())
    if form == "dx":
        return partial(aten.mkldnn_linear_backward_input, (tokens, inputs), first, stored[1])
    x, weight = stored[1].to_mkldnn(), torch.empty(outputs, inputs)
    return lambda: aten.mkldnn_linear_backward_weights(first, x, weight, False)[0]


def in_blis(blis: ctypes.CDLL, a: Tensor, b: Tensor, out: Tensor) -> Job:
    def strided(x: Tensor) -> list[Any]:
        return [ctypes.c_void_p(x.data_ptr()), *map(ctypes.c_int64, x.stride())]

    no_transpose = 0
    one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
    m_n_k = map(ctypes.c_int64, (*out.shape, a.shape[1]))
    return partial(
        blis.bli_sgemm,
        no_transpose,
        no_transpose,
        *m_n_k,
        one,
        *strided(a),
        *strided(b),
        zero,
        *strided(out),
    )


def kernel(name: str, sizes: list[int]) -> float:
    if name in COLLECTIVES:
        return in_gloo(name, sizes[0])
    if len(sizes) == 1 or name.startswith("fp8"):
        return seconds_of(on_weights(name, *sizes))
    forward, inputs = layer(name.removesuffix("_backward"), sizes)
    if name.endswith("cross_entropy"):
        logits = inputs[0].requires_grad_()
        return seconds_of(lambda: torch.autograd.grad(forward(logits), logits))
    if not name.endswith("_backward"):
        return seconds_of(lambda: forward(*inputs))
    y = forward(*(x.requires_grad_() for x in inputs))
    dy = noise(*y.shape).to(y.dtype)
    return seconds_of(lambda: torch.autograd.grad(y, inputs, dy, retain_graph=True))


def layer(name: str, sizes: list[int]) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """As eager PyTorch models write it, and its inputs."""
    width = sizes[-1]
    ids = torch.arange(sizes[0]) * (sizes[1] // sizes[0])
    if name == "embedding":
        return partial(F.embedding, ids), [noise(*sizes[1:])]

    def xs(count: int) -> list[Tensor]:
        return [noise(*sizes) for _ in range(count)]

    match name:
        case "attention" | "causal_attention":
            attend = partial(F.scaled_dot_product_attention, is_causal=name != "attention")
            return attend, [x[None].transpose(1, 2) for x in xs(3)]
        case "bf16_attention":
            return F.scaled_dot_product_attention, [
                x.bfloat16()[None].transpose(1, 2) for x in xs(3)
            ]
        case "layer_norm":
            return lambda x, *p: F.layer_norm(x, [width], *p), [*xs(1), noise(width), noise(width)]
        case "rms_norm":
            return lambda x, scale: F.rms_norm(x, [width], scale), [*xs(1), noise(width)]
        case "gelu":
            return partial(F.gelu, approximate="tanh"), xs(1)
        case "gelu_erf":
            return F.gelu, xs(1)
        case "gelu_mul":
            return lambda gate, up: F.gelu(gate, approximate="tanh") * up, xs(2)
        case "silu_mul":
            return lambda gate, up: F.silu(gate) * up, xs(2)
        case "add":
            return torch.add, xs(2)
        case "gated_add":
            return torch.addcmul, [*xs(2), noise(width)]
        case "sum_rows":
            return lambda x: x.sum(0), xs(1)
        case "rope_interleaved":
            turns = torch.view_as_complex(noise(sizes[0], 1, width // 2, 2))
            return lambda x: torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns, xs(1)
        case "rope_halves":
            return rope_halves, [*xs(1), noise(sizes[0], 1, width), noise(sizes[0], 1, width)]
        case "softmax":
            return lambda x: x.softmax(-1), xs(1)
        case "cross_entropy":
            return lambda logits: F.cross_entropy(logits, ids, reduction="sum"), xs(1)
        case "capped_cross_entropy":
            return lambda x: F.cross_entropy(30 * torch.tanh(x / 30), ids, reduction="sum"), xs(1)
    raise ValueError(f"{name} has no peer")


def rope_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def on_weights(name: str, count: int, block: int = 1) -> Job:
    x = noise(count)
    blocks = x.view(-1, block)

    def encode(blocks: Tensor) -> tuple[Tensor, Tensor]:
        scales = blocks.abs().amax(1, keepdim=True) / LARGEST_FP8
        return (blocks / scales).to(torch.float8_e4m3fn), scales

    match name:
        case "adamw":
            x.grad = noise(count)
            optimizer = torch.optim.AdamW([x], lr=1e-5, fused=True)
            optimizer.step()
            return lambda: optimizer.step()
        case "sum_of_squares":
            return partial(torch.linalg.vector_norm, x)
        case "cast_to_bf16":
            return partial(x.bfloat16().copy_, x)
        case "cast_from_bf16":
            return partial(x.copy_, x.bfloat16())
        case "fp8_encode":
            return partial(encode, blocks)
        case "fp8_decode":
            codes, scales = encode(blocks)
            return lambda: blocks.copy_(codes).mul_(scales)
        case "fp8_sum":
            own, other = blocks.chunk(RANKS)
            codes, scales = encode(other)
            return lambda: torch.addcmul(own, codes.float(), scales)
    raise ValueError(f"{name} has no peer")


def in_gloo(name: str, count: int) -> float:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            gloo_rank, (name, count, Path(folder)), RANKS, start_method="fork"
        )
        return max(float(Path(folder, str(rank)).read_text()) for rank in range(RANKS))


def gloo_rank(rank: int, name: str, count: int, folder: Path) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    whole, other, part = torch.zeros(count), torch.zeros(count), torch.zeros(count // RANKS)
    jobs: dict[str, Job] = {
        "all_gather": lambda: dist.all_gather_into_tensor(whole, part),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole),
        "all_reduce": lambda: dist.all_reduce(whole),
        "all_to_all": lambda: dist.all_to_all_single(other, whole),
    }
    times = []
    # Both ranks must make as many calls, so the clock cannot decide.
    for _ in range(11 if count > 1 << 20 else 101):
        began = time.perf_counter()
        jobs[name]()
        times.append(time.perf_counter() - began)
    (folder / str(rank)).write_text(str(median(times)))
    dist.destroy_process_group()
