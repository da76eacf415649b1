"""Package a model for MLflow with what serving it elsewhere takes: code, packages, signature."""

import json
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mlflow
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

import cmbrl
from cmbrl.storage.records import types_to_trust

ALWAYS = (
    *("fsspec", "mlflow", "numpy", "pandas", "pillow", "platformdirs", "pyarrow", "safetensors"),
    *("scikit-learn", "scipy", "threadpoolctl", "torch", "tqdm"),
)
FOR_FILES = {
    "*.cbm": ("catboost",),
    "*.skops": ("skops",),
    "backbone.safetensors": ("timm", "torchvision"),
    "backbone/config.json": ("transformers",),
    "encoder/config*.json": ("sentence-transformers", "transformers"),
}
"""The packages that a model needs if it holds such a file."""
NOT_FOR_SERVING = ("__pycache__", "__main__.py", "flows", "datasets", "report", "steps")


@contextmanager
def packaged(folder: Path, run_id: str, model_id: str) -> Iterator[Path]:
    """Yield a folder in MLflow's format. cmbrl is on no package index, so its code goes along."""
    trust = sorted({name for file in folder.glob("*.skops") for name in types_to_trust(file)})
    packages, modules = _origins({name.partition(".")[0] for name in trust})
    packages.update(ALWAYS, *(own for files, own in FOR_FILES.items() if any(folder.glob(files))))
    # A local version, as in 2.6.0+cpu, is on no index either.
    pins = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in sorted(packages)]
    # MLflow asks for type hints on `predict`, which served_model.py leaves out on purpose.
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(record=True):
        package, unneeded = Path(scratch, "package"), shutil.ignore_patterns(*NOT_FOR_SERVING)
        library = shutil.copytree(cmbrl.__path__[0], Path(scratch, "cmbrl"), ignore=unneeded)
        mlflow.pyfunc.save_model(
            path=str(package),
            mlflow_model=mlflow.models.Model(run_id=run_id, model_id=model_id),
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={"model": str(folder)},
            code_paths=[str(library), *modules],
            pip_requirements=pins,
            signature=_signature(json.loads((folder / "model.json").read_bytes())["interface"]),
            model_config={"trust": trust},
        )
        _forget_this_machine(package)
        yield package


def _forget_this_machine(package: Path) -> None:
    """Remove the paths that MLflow noted, and its copies of the working directory's uv project."""
    described = mlflow.models.Model.load(str(package))
    flavor = described.flavors["python_function"]
    flavor["model_code_path"] = Path(flavor["model_code_path"]).name
    for artifact in flavor["artifacts"].values():
        artifact["uri"] = artifact["path"]
    described.save(str(package / "MLmodel"))
    for name in ("uv.lock", "pyproject.toml", ".python-version"):
        (package / name).unlink(missing_ok=True)


def _origins(modules: set[str]) -> tuple[set[str], list[str]]:
    """Find the packages that provide these modules, and the paths of the user's own."""
    packages, paths = set(), []
    modules = modules - sys.stdlib_module_names - {"cmbrl"}
    installed = metadata.packages_distributions() if modules else {}
    for module in sorted(modules):
        # A package that was installed from a folder or an address is not on the index.
        providers = map(metadata.distribution, installed.get(module, []))
        names = [own.name for own in providers if not own.read_text("direct_url.json")]
        packages.update(names)
        if not names and (spec := find_spec(module)):
            paths.append(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
    return packages, paths


def _signature(interface: dict[str, Any]) -> ModelSignature:
    """Let columns take any type, so that the model reads their values as it does from a file.

    MLflow would refuse whole numbers or a "?" under `double`, and all numbers under `string`. An
    array gets no schema, since MLflow would cast or refuse every type but one. The model checks it.
    """
    columns = interface["inputs"].get("columns", [])
    inputs: list[Any] = [ColSpec(AnyType(), name, required) for name, required in columns]
    outputs = [ColSpec(kind, name) for name, kind in interface["outputs"]]
    level = ParamSchema([ParamSpec("level", "double", 0.0)])  # 0 asks for no intervals or sets.
    return ModelSignature(Schema(inputs) if inputs else None, Schema(list(outputs)), level)
