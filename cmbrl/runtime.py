"""Devices and random streams. Nothing in the library touches a global seed."""

import hashlib
import math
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
    if torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise InputError("device is 'cuda', but PyTorch finds no CUDA device. Use 'auto' or 'cpu'.")
    return CPU


@contextmanager
def one_thread() -> Iterator[None]:
    """A sum's rounding depends on how many threads share it, and training magnifies that. On one
    thread a seed gives one result on any number of cores, and networks this small lose little."""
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
    """Adam's moments of an idle unit decay into denormal numbers, on which a CPU is very slow.
    The setting is this thread's alone."""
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
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    """For the small networks. On a CPU they stay in float32, whatever its instructions."""
    on = device.type == "cuda" and fast_bfloat16(device)
    return torch.autocast("cuda", torch.bfloat16) if on else nullcontext()


def seed_from(random_state: Any) -> int:
    """The seed that scikit-learn's `random_state` stands for."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return int(random_state)


def derive_seed(seed: int, *purpose: object) -> int:
    """A seed of its own for each purpose, so that no draw depends on the order of the others."""
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:7])


def torch_stream(seed: int, *purpose: object, device: torch.device = CPU) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed, *purpose))


def numpy_stream(seed: int, *purpose: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *purpose))
