"""Which code gave a row: its commit, and a digest of the part of the library that it measures."""

import ast
import hashlib
import subprocess
from functools import cache
from pathlib import Path

PROJECT = Path(__file__).parents[1]
STAMP = ["commit", "code"]
TRAINING = ("blanket", "datasets", "inputs", "latent", "learners", "nn", "params", "shortcuts")
AROUND = ("steps", "evaluation", "groups.py", "model.py", "rows.py", "runtime.py")
COMMANDS = ("pipeline", "run", "size", "sweeps")
"""The benchmarks that time whole commands."""
FINE_TUNE = ("finetuning", "table3-small", "table3-finetuned")
FINE_TUNING_CODE = [
    PROJECT / "cmbrl" / f"{name}.py"
    for name in ("inputs/images/finetune", "inputs/images/augmentation", "nn/swad")
]
RESUMING_CODE = PROJECT / "cmbrl" / "nn" / "checkpoint.py"
"""No benchmark resumes a training."""


def stamp(benchmark: str) -> dict[str, str]:
    """A commit ends in + if the library had changes that were not committed."""
    changed = _git("status", "--porcelain", "cmbrl", "flows")
    commit = _git("rev-parse", "--short=7", "HEAD") or "unknown"
    return {"commit": commit + "+" * bool(changed), "code": measured_code(benchmark)}


def _git(*arguments: str) -> str:
    found = subprocess.run(["git", *arguments], cwd=PROJECT, capture_output=True, text=True)
    return found.stdout.strip()


def measured_code(benchmark: str) -> str:
    parts = [f"cmbrl/{part}" for part in TRAINING + AROUND]
    if benchmark.startswith("adapt") or benchmark in (*COMMANDS, "fit"):
        parts.append("cmbrl/deployment")
    if benchmark in COMMANDS:
        parts += ["cmbrl/report", "flows"]
    files = [file for part in parts for file in (PROJECT / part, *(PROJECT / part).rglob("*"))]
    unused = [RESUMING_CODE, *([] if benchmark in FINE_TUNE else FINE_TUNING_CODE)]
    texts = [
        _code_of(file) for file in sorted(files) if file.suffix == ".py" and file not in unused
    ]
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:12]


@cache
def _code_of(file: Path) -> str:
    return bare_code(file.read_text("utf-8"))


def bare_code(source: str) -> str:
    """Drop the comments, docstrings and blank space, which change no result.

    Python's own printing of a syntax tree differs between versions, so the nodes are listed.
    """
    return repr(_listed(_WithoutDocstrings().visit(ast.parse(source))))


def _listed(node: object) -> object:
    if isinstance(node, ast.AST):
        fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return type(node).__name__, [(name, _listed(value)) for name, value in fields]
    return [_listed(item) for item in node] if isinstance(node, list) else node


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node
