import os
import signal
import sys
from importlib.metadata import version

import pytest
import safetensors.torch
import torch

from cmbrl.flows.environment import DEFAULTS
from cmbrl.inputs.images.backbone import empty_network
from tests.support import hospital_table

os.environ.update(DEFAULTS)
os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
torch.set_num_threads(1)
OUTSIDE = (
    *("PREFECT_API_URL", "PREFECT_PROFILES_PATH", "CMBRL_IMAGE_FOLDER"),
    *("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"),
)


@pytest.fixture(autouse=True, scope="session")
def _own_stores(tmp_path_factory):
    """No test reads or writes the developer's runs, servers or feature cache."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CMBRL_HOME", str(home))
        patch.setenv("CMBRL_CACHE", str(home / "cache"))
        patch.setenv("PREFECT_HOME", str(home / "prefect"))
        for name in OUTSIDE:
            patch.delenv(name, raising=False)
        # All of pytest's processes copy one empty Prefect database.
        name = f"prefect-{version('prefect')}"
        (shared := tmp_path_factory.getbasetemp().parent / name).mkdir(exist_ok=True)
        (home / "cache").mkdir()
        (home / "cache" / name).symlink_to(shared)
        yield


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the commands that the tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture
def hospitals(tmp_path):
    path = tmp_path / "hospitals.csv"
    hospital_table().to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def backbone_file(tmp_path_factory):
    """A tiny network with random weights, so that nothing is downloaded."""
    path = tmp_path_factory.mktemp("backbone") / "test_resnet.safetensors"
    safetensors.torch.save_file(empty_network("test_resnet", {}).state_dict(), path)
    return path
