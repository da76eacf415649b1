"""Replay a training step as a CUDA graph, which launches all its kernels in one call.

A graph repeats the kernels that it recorded, on the same memory. So a step must not read the
device, and whatever changes between steps must be a tensor that the step updates in place.
Graphs have not been run on a GPU, so they are off unless CMBRL_CUDA_GRAPHS is 1.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

Step = Callable[[], None]

EAGER_STEPS = 3
"""These create the optimiser's state and the libraries' workspaces, which a graph cannot."""

_wanted: ContextVar[bool | None] = ContextVar("cmbrl_cuda_graphs", default=None)
_one_capture = threading.Lock()


@contextmanager
def cuda_graphs(wanted: bool) -> Iterator[None]:
    """Turn graphs on or off in this thread, whatever the environment says."""
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


def uses_graphs(device: torch.device) -> bool:
    wanted = _wanted.get()
    wanted = os.environ.get("CMBRL_CUDA_GRAPHS") == "1" if wanted is None else wanted
    return wanted and device.type == "cuda"


def replayed(step: Step, generator: torch.Generator) -> Step:
    """Wrap a step that draws from `generator` alone. Each call of the result takes one step."""
    if not uses_graphs(generator.device):
        return step

    def steps() -> Iterator[None]:
        for _ in range(EAGER_STEPS):
            _on_side_stream(step)
            yield
        replay = capture(step, generator)
        while True:
            replay()
            yield

    return steps().__next__


def capture(step: Step, generator: torch.Generator) -> Step:
    """Record a step without running it. Each replay draws new numbers from the generator."""
    graph = torch.cuda.CUDAGraph()
    if torch.__version__ < "2.14":  # Later versions find the generator by themselves.
        graph.register_generator_state(generator)
    # Another thread may be training meanwhile, and its calls are no error of this capture.
    with _one_capture, torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay


def _on_side_stream(step: Step) -> None:
    """PyTorch asks that the steps before a capture do not run on the default stream."""
    side, usual = torch.cuda.Stream(), torch.cuda.current_stream()
    side.wait_stream(usual)
    with torch.cuda.stream(side):
        step()
    usual.wait_stream(side)
