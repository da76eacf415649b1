"""On the `meta` device a tensor has no values, so a step that reads one, or that mixes in a tensor
of the CPU, fails. That checks placement and synchronisation without a GPU."""

from typing import get_args

import numpy as np
import pytest
import torch

from cmbrl import CMBRLClassifier, CMBRLRegressor, InputError, load
from cmbrl.latent.inference import optimize_latents
from cmbrl.latent.losses import vae_losses
from cmbrl.latent.priors import PRIORS
from cmbrl.latent.vae import VAE, Architecture
from cmbrl.learners.objectives.objective import Batch, Setting
from cmbrl.learners.objectives.training import OBJECTIVES
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import InferenceParams, Method
from cmbrl.runtime import resolve_device, torch_generator
from tests.support import QUICK

META = torch.device("meta")


@pytest.mark.parametrize("channels", [None, 2])
@pytest.mark.parametrize("prior", PRIORS)
def test_a_vae_step_and_eq_7_stay_on_the_device(prior, channels):
    vae = VAE(Architecture(8, 3, 2, 4, 1.0, prior, True, channels, False), torch_generator(0)).to(
        META
    )
    x, context = torch.empty(5, 8, device=META), torch.empty(5, 3, device=META)
    losses = vae_losses(vae, x, context, None)
    (losses.elbo + losses.score_matching).backward()
    assert {weight.grad.device for weight in vae.encoder.parameters()} == {META}
    members = torch.zeros(1, dtype=torch.long, device=META)
    assert optimize_latents(vae, x, members, InferenceParams(steps=1)).device == META


@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_objective_stays_on_the_device(name):
    network = MLP([3, 4, 2], torch_generator(0), members=2).to(META)
    objective = OBJECTIVES[name](network, Setting(0.5, 0, 2, 0)).to(META)
    x, y = torch.empty(2, 8, 3, device=META), torch.empty(2, 8, dtype=torch.long, device=META)
    objective(network, Batch(x, y, torch.arange(2, device=META), 1, None)).sum().backward()
    assert {weight.grad.device for weight in network.parameters()} == {META}


def test_a_missing_cuda_device_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="no CUDA device"):
        CMBRLClassifier(device="cuda").fit([[0], [1]], [0, 1])


@pytest.mark.parametrize(
    ("gpu", "built", "usable"),
    [
        ((7, 0), ["sm_75", "sm_80", "compute_120"], False),
        ((8, 9), ["sm_75", "sm_86"], True),
        ((12, 0), ["sm_80", "sm_90"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((12, 0), ["sm_90a", "compute_90a"], False),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_auto_takes_a_gpu_only_if_torch_has_kernels_for_it(gpu, built, usable, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    if usable:
        assert resolve_device("auto").type == "cuda"
        return
    with pytest.warns(UserWarning, match="Using the CPU, because .* no kernels for this GPU"):
        assert resolve_device("auto").type == "cpu"
    with pytest.raises(InputError, match="no kernels"):
        resolve_device("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [CMBRLClassifier, CMBRLRegressor])
@pytest.mark.parametrize("method", get_args(Method))
def test_a_model_trained_on_the_gpu_loads_on_the_cpu(method, kind, tmp_path):
    x = np.random.default_rng(0).normal(size=(600, 4))
    y = x[:, 0] if kind is CMBRLRegressor else x[:, 0] > 0
    params = QUICK | {"latent.encoder": "x", "predictor.weight": 0.2, "predictor.max_steps": 200}
    model = kind(method, params=params, device="cuda", random_state=0).fit(x, y, np.arange(600) % 3)
    model.save(tmp_path)
    assert model.score(x, y) > 0.7
    assert load(tmp_path, "cpu").score(x, y) == pytest.approx(model.score(x, y), abs=0.03)
