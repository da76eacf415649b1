"""Latents that the user names as nuisances, such as `z3@5d1f0a`. They are known in every row."""

from collections.abc import Sequence

import torch

from cmbrl.errors import InputError, unknown_name
from cmbrl.inputs.nuisance import is_latent_name
from cmbrl.steps.job import Job
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.rows import Rows


def nuisances_of(job: Job, parts: Sequence[Rows]) -> tuple[list[Nuisance], list[str]]:
    """List the data's nuisances, and the named latents with their values in these rows' latents.

    The notes say which were named without their whole tag, so that they could not be checked.
    """
    found, notes = {nuisance.name: nuisance for nuisance in job.prepared("nuisances")}, list[str]()
    given = [name.strip().lower() for name in job.params.data.nuisance if is_latent_name(name)]
    if not (given := [name for name in given if name not in map(str.lower, found)]):
        return list(found.values()), notes
    representation, training = job.product("train_vae").representation, job.latents()
    if representation.keeps_columns:
        raise InputError(
            f"There is no column {given[0]!r}, and no latent of that name either: this data's "
            "columns are its latents. Name a column as the nuisance."
        )
    names, tags = representation.names([]), representation.tags(training)
    for name, _, tag in (own.partition("@") for own in given):
        if name not in names:
            raise unknown_name("latent", name, names)
        latent = names.index(name)
        if not tags[latent].startswith(tag):
            raise InputError(
                f"{name}@{tag} is a latent of other data, other settings or another seed. Run "
                "without it, and take the name from that report."
            )
        if tag != tags[latent]:
            notes.append(
                f"The latent {name} was struck out. It is {name}@{tags[latent]} here, and is the "
                "one that you saw only if that report has the same tag. Give the whole tag, and "
                "any other is refused."
            )
        own = training.x[:, latent].cpu()
        values = torch.full([1 + max(int(part.origin.max()) for part in parts)], torch.nan)
        for part in parts:
            values[part.origin.cpu()] = (part.x[:, latent].cpu() - own.mean()) / own.std()
        found[name] = Nuisance(name, None, values)
    return list(found.values()), notes
