"""Collect garbage seldom. By default that takes a third of the time to import torch or Prefect.

Run as a script, this is `python -m MODULE ...` with that setting.
"""

import atexit
import gc
import runpy
import sys

ALLOCATIONS = 100_000


def collect_seldom() -> None:
    gc.set_threshold(ALLOCATIONS)
    atexit.register(gc.freeze)  # Or the interpreter walks every object once more as it ends.


def module_command(*arguments: str) -> list[str]:
    return [sys.executable, "-P", __file__, *arguments]


if __name__ == "__main__":
    collect_seldom()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
