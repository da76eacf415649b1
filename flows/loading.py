"""Load the model of `predict`, `audit` or `adapt`."""

import argparse

from cmbrl.errors import InputError
from cmbrl.model.trained import Model
from cmbrl.utils.runtime import resolve_device


def load_model(args: argparse.Namespace) -> Model:
    """Refuse a missing input or device first, since a model may take a while to load."""
    if not args.input.exists():
        raise InputError(f"There is no file or folder {args.input}.")
    resolve_device(args.device)
    return Model.load(args.model, args.trust)
