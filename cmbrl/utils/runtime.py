"""Devices and random generators. Nothing in the library touches a global seed."""

import hashlib
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from cmbrl.errors import InputError, unknown_name

DEVICES = ("auto", "cpu", "cuda")
CPU = torch.device("cpu")


def resolve_device(name: str) -> torch.device:
    """Turn `auto`, `cpu` or `cuda` into a device that exists."""
    if name not in DEVICES:
        raise unknown_name("device", name, DEVICES)
    if name == "cpu":
        return CPU
    present = torch.cuda.is_available()
    problem = _missing_kernels() if present else "PyTorch finds no CUDA device"
    if problem is None:
        return torch.device("cuda")
    if name == "cuda":
        raise InputError(f"device is 'cuda', but {problem}. Use 'auto' or 'cpu'.")
    if present:
        warnings.warn(f"Using the CPU, because {problem}.", stacklevel=1)
    return CPU


def _missing_kernels() -> str | None:
    """Say why the installed PyTorch cannot run on the GPU, if it cannot.

    A binary (sm_80) runs on its own major version from its minor one up. PTX (compute_80) runs on
    anything newer. A target with a letter (sm_90a) runs on that very version.
    """
    built = re.findall(r"(sm|compute)_(\d+)(a?)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability()
    own = 10 * major + minor
    for kind, digits, exact in built:
        target = int(digits)
        reaches = target <= own and (kind == "compute" or target // 10 == major)
        if target == own or (reaches and not exact):
            return None
    if not built:  # A build for AMD's GPUs names its targets otherwise.
        return None
    return (
        f"PyTorch {torch.__version__} has no kernels for this GPU (sm_{own}), only for "
        f"{', '.join(torch.cuda.get_arch_list())}"
    )


@contextmanager
def one_thread() -> Iterator[None]:
    """Compute on one thread, so that a seed gives one result on any number of cores.

    A sum's rounding depends on how many threads share it, and training magnifies that.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)


_pools = cache(ThreadpoolController)


@contextmanager
def no_denormals() -> Iterator[None]:
    """Round denormal numbers to zero, in this thread.

    Adam's moments of an idle unit decay into them, and a CPU is very slow on them.
    """
    before = math.ulp(0) * 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)


@cache
def fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Older versions of PyTorch have no public way to ask, and stay in float32.
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16"))


def mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    """Run the small networks in bfloat16 on a GPU that has it. On a CPU they stay in float32."""
    on = device.type == "cuda" and fast_bfloat16(device)
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False) if on else nullcontext()


def seed_from(random_state: Any) -> int:
    """Turn scikit-learn's `random_state` into a seed."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return int(random_state)


def derive_seed(seed: int, *purpose: object) -> int:
    """Derive a seed for one purpose, so that no draw depends on the order of the others."""
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:7])


def torch_generator(seed: int, *purpose: object, device: torch.device = CPU) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed, *purpose))


def numpy_generator(seed: int, *purpose: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *purpose))
