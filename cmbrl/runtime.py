"""Devices and random streams. Nothing in the library touches a global seed."""

import hashlib

import numpy as np
import torch

from cmbrl.errors import InputError

CPU = torch.device("cpu")


def resolve_device(name: str) -> torch.device:
    """Turn `auto`, `cpu` or `cuda` into a device that exists."""
    if name == "cpu":
        return CPU
    if torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise InputError("device is 'cuda', but PyTorch finds no CUDA device. Use 'auto' or 'cpu'.")
    return CPU


def derive_seed(seed: int, *purpose: object) -> int:
    """A seed of its own for each purpose, so that no draw depends on the order of the others."""
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:7])


def torch_stream(seed: int, *purpose: object, device: torch.device = CPU) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed, *purpose))


def numpy_stream(seed: int, *purpose: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *purpose))
