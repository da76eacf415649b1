"""Strike out a latent: turn its name in data.nuisance into a nuisance known in every row."""

from collections.abc import Sequence

import torch

from cmbrl.errors import InputError, unknown_name
from cmbrl.inputs.nuisance import is_latent_name
from cmbrl.latent.representation import tags
from cmbrl.steps.job import Job
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.rows import Rows


def nuisances_of(job: Job, parts: Sequence[Rows]) -> list[Nuisance]:
    """List the nuisances of the data, and the struck latents with their values in these rows.

    The first of the `parts` holds the training rows' latents.
    """
    found = job.nuisances()
    columns = {nuisance.name.lower() for nuisance in found}
    given = [name.strip().lower() for name in job.params.data.nuisance if is_latent_name(name)]
    given = [name for name in given if name not in columns]
    representation = job.product("train_vae").representation
    if given and representation.vae is None:
        raise InputError(
            f"There is no column {given[0]!r}, and no latent of that name either: this data's "
            "columns are its latents. Name a column as the nuisance."
        )
    struck = {}
    for name, _, tag in (own.partition("@") for own in given):
        if name not in representation.names:
            raise unknown_name("latent", name, representation.names)
        latent = representation.names.index(name)
        if not tags(parts[0])[latent].startswith(tag):
            raise InputError(
                f"{name}@{tag} is a latent of other data, other settings or another seed. Run "
                "without it, and take the name from that report."
            )
        values = torch.full([1 + max(int(part.origin.max()) for part in parts)], torch.nan)
        own = parts[0].x[:, latent]
        for part in parts:
            values[part.origin.cpu()] = ((part.x[:, latent] - own.mean()) / own.std()).cpu()
        struck[name] = Nuisance(name, None, values)
    return [*found, *struck.values()]


def untagged_notes(job: Job) -> list[str]:
    """Say which latents were struck without their whole tag, so that they could not be checked."""
    columns = {nuisance.name.lower() for nuisance in job.nuisances()}
    given = (name.strip().lower() for name in job.params.data.nuisance if is_latent_name(name))
    struck = [name.partition("@") for name in given if name not in columns]
    return [
        f"The latent {name} was struck out. It is {name}@{whole} here, and is the one that you saw "
        "only if that report has the same tag. Give the whole tag, and any other is refused."
        for name, _, tag in struck
        if tag != (whole := tags(job.latents())[int(name[1:])])
    ]
