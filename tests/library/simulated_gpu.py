"""A stand-in for a GPU. Tensors compute on the CPU, but remember where they were put.

Every call to torch is checked against CUDA's rules of placement. A breach is recorded with the
library's line that made it, and the computation goes on.
"""

import threading
import traceback
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import cmbrl

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
LIBRARY = str(Path(cmbrl.__file__).parent)
CpuGenerator = torch.Generator
FOLLOW_THE_FIRST = {"copy_", "view_as", "expand_as", "reshape_as", "__deepcopy__"}
UNCHECKED = {"__set__", "_parse_to", "device", "backward", "_has_compatible_shallow_copy_type"}
CUDA_ANSWERS = {
    "is_available": True,
    "get_arch_list": ["sm_80"],
    "get_device_capability": (8, 0),
    "is_bf16_supported": False,
    "is_current_stream_capturing": False,
    "empty_cache": None,
    "_lazy_init": None,
}


class _AnyGenerator(type(CpuGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, CpuGenerator)


class PlacedGenerator(CpuGenerator, metaclass=_AnyGenerator):
    device = CPU

    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        self.device = torch.device(device)


def tensors_in(value):
    return [v for v in tree_leaves(value) if isinstance(v, torch.Tensor) and not v.is_sparse]


def on_gpu(tensor):
    """The mark is on the storage, so that views and parameters share it."""
    return not tensor.is_sparse and hasattr(tensor.untyped_storage(), "on_gpu")


def placed(result, gpu, given=()):
    """Mark a result. One that shares its memory with a tensor of the other device is copied."""
    other = {t.untyped_storage().data_ptr() for t in given if on_gpu(t) != gpu}
    if isinstance(result, torch.Tensor) and tensors_in(result):
        result = result.clone() if result.untyped_storage().data_ptr() in other else result
    for tensor in tensors_in(result) if gpu else []:
        tensor.untyped_storage().on_gpu = True
    return result


class Placement(TorchFunctionMode):
    def __init__(self, breaches):
        super().__init__()
        self.breaches = breaches

    def require(self, holds, rule):
        if not holds:
            own = [frame for frame in traceback.extract_stack() if LIBRARY in frame.filename]
            where = f"{Path(own[-1].filename).name}:{own[-1].lineno}" if own else "elsewhere"
            self.breaches.add(f"{where}: {rule}")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in UNCHECKED:
            return func(*args, **kwargs)
        if name == "__get__":
            return self.attribute(func.__self__.__name__, args[0], func(*args))
        if name in ("to", "cpu", "cuda"):
            return self.moved(name, *args, **kwargs)
        given = tensors_in([args, kwargs])
        gpu = self.device_of_result(name, args, kwargs, given)
        if (generator := kwargs.get("generator")) is not None:
            self.require((generator.device.type == "cuda") == gpu, "a generator of another device")
        is_sent = kwargs.get("device") is not None
        if is_sent and gpu:
            kwargs["device"] = CPU
        return placed(func(*args, **kwargs), gpu, given if is_sent else ())

    def attribute(self, name, tensor, value):
        if not on_gpu(tensor):
            return value
        if name == "grad":
            return placed(value, True)
        return {"device": GPU, "is_cuda": True, "is_cpu": False}.get(name, value)

    def moved(self, name, tensor, *args, **kwargs):
        gpu, dtype = {"cpu": False, "cuda": True}.get(name, on_gpu(tensor)), None
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, torch.Tensor):
                gpu, dtype = on_gpu(argument), argument.dtype
            elif isinstance(argument, torch.device | str):
                gpu = torch.device(argument).type == "cuda"
            elif isinstance(argument, torch.dtype):
                dtype = argument
        return placed(tensor.to(dtype=dtype, copy=kwargs.get("copy", False)), gpu, [tensor])

    def device_of_result(self, name, args, kwargs, given):
        """Check the arguments, and say whether the result is on the GPU."""
        if kwargs.get("device") is not None:
            return torch.device(kwargs["device"]).type == "cuda"
        if not any(map(on_gpu, given)):
            return False
        if name.startswith("new_") or name in FOLLOW_THE_FIRST:
            return on_gpu(given[0])
        if name in ("__getitem__", "__setitem__"):  # The index may be on the CPU.
            index_on_gpu = any(on_gpu(t) and t.ndim for t in tensors_in(args[1]))
            self.require(on_gpu(args[0]) or not index_on_gpu, "an index on the GPU")
            if name == "__setitem__" and any(t.ndim for t in tensors_in(args[1])):
                agree = all(on_gpu(t) == on_gpu(args[0]) for t in tensors_in(args[2]) if t.ndim)
                self.require(agree, "values of another device")
            return on_gpu(args[0])
        self.require(name not in ("numpy", "__array__") or kwargs.get("force"), "NumPy on the GPU")
        self.require(all(on_gpu(t) for t in given if t.ndim and t.numel()), f"{name} mixes devices")
        return name != "tensor" or isinstance(args[0], torch.Tensor)


@contextmanager
def simulated_gpu():
    """Yield the set of breaches, which grows while the block and its threads run."""
    breaches, run = set(), threading.Thread.run

    def run_checked(thread):
        with Placement(breaches):
            run(thread)

    import_module("torch._dynamo")  # It looks at the devices when it is first imported.

    with ExitStack() as stack:
        for name, answer in CUDA_ANSWERS.items():
            stack.enter_context(patch.object(torch.cuda, name, return_value=answer))
        stack.enter_context(patch("torch.accelerator.current_accelerator", return_value=None))
        stack.enter_context(patch.object(torch, "Generator", PlacedGenerator))
        stack.enter_context(patch.object(threading.Thread, "run", run_checked))
        stack.enter_context(Placement(breaches))
        yield breaches
