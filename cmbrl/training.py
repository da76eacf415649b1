"""The steps of a training, in order. The estimator, a DVC stage and a sweep all call these."""

from dataclasses import replace

from cmbrl.blanket.screening import Screening, screen_latents
from cmbrl.blanket.search import Map
from cmbrl.blanket.verification import Blanket, verify_blanket
from cmbrl.data.prepare import Prepared
from cmbrl.data.rows import Rows
from cmbrl.latent.phase import fit_representation
from cmbrl.latent.representation import Representation
from cmbrl.metrics import scores
from cmbrl.model import Model
from cmbrl.params.methods import apply_method
from cmbrl.params.schema import Params
from cmbrl.predictor.phase import Predictor, fit_predictor
from cmbrl.runtime import one_thread, resolve_device


@one_thread()
def learn_latents(training: Rows, params: Params) -> tuple[Representation, Rows]:
    device = resolve_device(params.device)
    representation = fit_representation(training, params.latent, params.seed, device)
    return representation, representation.training_latents(training, device)


@one_thread()
def screen(latents: Rows, params: Params, map_: Map = map) -> Screening:
    return screen_latents(latents, params.blanket, params.seed, resolve_device(params.device), map_)


@one_thread()
def verify(latents: Rows, screening: Screening, params: Params) -> Blanket:
    device = resolve_device(params.device)
    return verify_blanket(latents, screening, params.blanket, params.seed, device)


@one_thread()
def learn_predictor(latents: Rows, blanket: Blanket, params: Params) -> Predictor:
    members = blanket.members if blanket.excludes_any else None
    device = resolve_device(params.device)
    return fit_predictor(latents, params.predictor, params.seed, device, members)


@one_thread()
def learn_baseline(training: Rows, params: Params) -> Predictor:
    """ERM: the same predictor on the inputs themselves. It equals the method `erm`."""
    plain = replace(params.predictor, correction=False, objective="erm")
    return fit_predictor(training, plain, params.seed, resolve_device(params.device))


@one_thread()
def validated(model: Model, validation: Rows, device: str) -> Model:
    found = scores(model.outputs(validation.x, device), validation, model.coding.target)
    return replace(model, validation=found)


def train(prepared: Prepared, params: Params) -> Model:
    params = apply_method(params)
    representation, latents = learn_latents(prepared.training, params)
    blanket = verify(latents, screen(latents, params), params)
    predictor = learn_predictor(latents, blanket, params)
    model = Model(params, prepared.coding, representation, blanket, predictor)
    return validated(model, prepared.validation, params.device)
