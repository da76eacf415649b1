"""On the `meta` device a tensor has no values, so a step that reads one, or that mixes in a tensor
of the CPU, fails. That checks placement and synchronisation without a GPU."""

import pytest
import torch

from cmbrl import CMBRLClassifier, InputError, gpu_check
from cmbrl.flows.cli import main
from cmbrl.flows.commands import check_gpu
from cmbrl.latent.priors import PRIORS
from cmbrl.latent.representation import optimize_latents
from cmbrl.latent.vae import VAE, Architecture, vae_losses
from cmbrl.learners.objectives.objective import Batch, Setting
from cmbrl.learners.objectives.training import OBJECTIVES
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import InferenceParams
from cmbrl.utils.runtime import resolve_device, torch_generator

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


@pytest.mark.parametrize("kind", OBJECTIVES.values())
def test_an_objective_stays_on_the_device(kind):
    setting = Setting(0.5, 0, 2, 0)
    network = kind._network(MLP([3, 4, 4, 2], torch_generator(0), members=2), setting).to(META)
    x, y = torch.empty(2, 8, 3, device=META), torch.empty(2, 8, dtype=torch.long, device=META)
    batch = Batch(x, y, torch.arange(2, device=META), y[0, 0], None)
    for turn in kind(network, setting).to(META)._turns(network):
        turn.loss(network, batch).sum().backward(inputs=turn.weights)
        assert {weight.grad.device for weight in turn.weights} == {META}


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
@pytest.mark.parametrize("name", gpu_check.CHECKS)
def test_the_gpu_passes_each_check_of_check_gpu(name):
    gpu_check.CHECKS[name]("cuda")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["cmbrl, numbers", "ctrans, classes", "irm, CUDA graphs", "fine-tuning with SWAD"]
)
def test_so_does_the_cpu(name):
    gpu_check.CHECKS[name]("cpu")


def test_check_gpu_goes_on_after_a_failure_and_prints_the_times_side_by_side(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check-gpu"]) == 2
    assert "no CUDA device" in capsys.readouterr().err
    monkeypatch.setattr(check_gpu, "resolve_device", str)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A card")
    monkeypatch.setattr(gpu_check, "MIN_SCORE", 1.5)
    wrong = gpu_check.CHECKS["linear, classes"]
    monkeypatch.setattr(gpu_check, "CHECKS", {"first": lambda _: wrong("cpu"), "second": str})
    monkeypatch.setattr(gpu_check, "phase_times", lambda p, graphs: {"phase_1": len(p.device) / 2})
    assert main(["check-gpu"]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert "FAILED first: CheckFailed: it scores only 1.00 passed second" in printed
    assert "CPU GPU GPU with graphs Phase I, seconds 1.50 2.00 2.00 4 of 5 passed" in printed
