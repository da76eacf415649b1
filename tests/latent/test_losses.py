from functools import partial

import pytest
import torch

from cmbrl.latent.priors import PRIORS
from cmbrl.latent.vae import VAE, Architecture, score_matching_loss, vae_losses
from cmbrl.utils.runtime import torch_generator


def shaken_vae(prior, smooth=False):
    """Away from the start, where zero weights hide gradients."""
    generator = torch_generator(0)
    vae = VAE(Architecture(6, 2, 3, 8, 0.5, prior, True, None, smooth), generator)
    with torch.no_grad():
        for weight in vae.parameters():
            weight += 0.1 * torch.randn(weight.shape, generator=generator)
    return vae, torch.randn(32, 6, generator=generator), torch.eye(2).repeat(16, 1)


def test_score_matching_recovers_a_gaussian_for_each_context():
    generator, context = torch_generator(0), torch.eye(2).repeat(256, 1)
    means, spreads = torch.tensor([[1.0, -1], [-0.5, 0]]), torch.tensor([[0.5, 1], [1.2, 0.8]])
    prior, blur, steps = PRIORS["factorized"](2, 2, generator, False), torch.tensor(0.6), 500
    optimizer = torch.optim.Adam(prior.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        draw, noise = torch.randn(2, 512, 2, generator=generator)
        z = context @ means + context @ spreads * draw + blur * noise
        optimizer.zero_grad()
        score_matching_loss(prior(z, context).score, noise, blur).backward()
        optimizer.step()
        schedule.step()
    linear, log_precision = prior.gaussian_lambda(torch.eye(2)).detach().chunk(2, 1)
    variances = (-log_precision).exp()
    assert torch.allclose(linear * variances, means, atol=0.06)
    assert torch.allclose(variances, spreads**2 + blur**2, rtol=0.08)


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("prior", ["factorized", "nonfactorized", "shared"])
def test_neither_loss_moves_the_others_parameters(prior, smooth):
    for loss, trained in (("elbo", {"encoder", "decoder"}), ("score_matching", {"prior"})):
        vae, x, context = shaken_vae(prior, smooth)
        getattr(vae_losses(vae, x, context, torch_generator(1)), loss).backward()
        moved = [name for name, w in vae.named_parameters() if w.grad is not None and w.grad.any()]
        assert {name.partition(".")[0] for name in moved} == trained


def log_density(prior, z, context):
    """The NF-iVAE's T(z) . lambda(y, u), for autograd to differentiate."""
    linear, log_precision = prior.gaussian_lambda(context).chunk(2, -1)
    network = (prior.statistics(z) * prior.network_lambda(context)).sum(1)
    return (z * linear - log_precision.exp() * z**2 / 2).sum(1) + network


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("name", PRIORS)
def test_a_priors_score_is_the_slope_of_its_log_density(name, smooth, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "float", lambda self: self)
    vae, x, context = shaken_vae(name, smooth)
    prior, z, context = vae.prior.double(), x[:, :3].double(), context.double()
    slopes = [
        (prior(z + step, context).log_density - prior(z - step, context).log_density) / 2e-7
        for step in 1e-7 * torch.eye(3, dtype=torch.double)
    ]
    torch.testing.assert_close(prior(z, context).score, torch.stack(slopes, 1), atol=1e-5, rtol=0)


def test_the_elbo_has_the_gradient_of_its_textbook_form():
    vae, x, context = shaken_vae("nonfactorized")
    weights = list(vae.encoder.parameters())
    found = torch.autograd.grad(vae_losses(vae, x, context, torch_generator(1)).elbo, weights)
    mean, log_variance = vae.encode(x, context)
    q = torch.distributions.Normal(mean, (log_variance / 2).exp())
    z = mean + q.scale * torch.randn(mean.shape, generator=torch_generator(1))
    likelihood = torch.distributions.Normal(vae.decoder(z), 0.5).log_prob(x).sum(1)
    elbo = (likelihood + log_density(vae.prior, z, context) + q.entropy().sum(1)).mean()
    torch.testing.assert_close(found, torch.autograd.grad(-elbo, weights))


@pytest.mark.parametrize("name", PRIORS)
def test_every_prior_starts_as_a_standard_normal(name):
    z = torch.randn(5, 3, generator=torch_generator(0))
    prior = PRIORS[name](3, 5, torch_generator(0), False)
    torch.testing.assert_close(prior(z, torch.eye(5)).score, -z)


@pytest.mark.parametrize(
    ("name", "coupled", "alike"),
    [("factorized", False, True), ("shared", True, True), ("nonfactorized", True, False)],
)
def test_how_each_prior_couples_its_latents(name, coupled, alike):
    prior, z = shaken_vae(name, smooth=True)[0].prior, torch.ones(1, 3)
    first, second = (
        torch.autograd.functional.jacobian(partial(prior, context=context), z)[1][0, 0, 0, 1]
        for context in torch.eye(2).split(1)
    )
    assert (bool(first != 0), bool(first == second)) == (coupled, alike)
