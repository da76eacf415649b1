"""Latents that the user names as nuisances, such as `z3@5d1f0a`. They are known in every row."""

from collections.abc import Sequence

import torch

from cmbrl.errors import InputError, unknown_name
from cmbrl.inputs.nuisance import is_latent_name
from cmbrl.steps.job import Job
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.rows import Rows


def nuisances_of(job: Job, parts: Sequence[Rows]) -> list[Nuisance]:
    """List the data's nuisances, and the named latents with their values in these rows' latents."""
    found, training = list(job.prepared("nuisances")), job.latents()
    for name, (latent, _, _) in _named_latents(job).items():
        own = training.x[:, latent].cpu()
        values = torch.full([1 + max(int(part.origin.max()) for part in parts)], torch.nan)
        for part in parts:
            values[part.origin.cpu()] = (part.x[:, latent].cpu() - own.mean()) / own.std()
        found.append(Nuisance(name, None, values))
    return found


def untagged_notes(job: Job) -> list[str]:
    """Say which latents were named without their whole tag, so that they could not be checked."""
    return [
        f"The latent {name} was struck out. It is {name}@{whole} here, and is the one that you saw "
        "only if that report has the same tag. Give the whole tag, and any other is refused."
        for name, (_, tag, whole) in _named_latents(job).items()
        if tag != whole
    ]


def _named_latents(job: Job) -> dict[str, tuple[int, str, str]]:
    """Check the latents in data.nuisance. Each gets its number, its given tag and its whole one."""
    columns = {nuisance.name.lower() for nuisance in job.prepared("nuisances")}
    given = [name.strip().lower() for name in job.params.data.nuisance if is_latent_name(name)]
    if not (given := [name for name in given if name not in columns]):
        return {}
    representation = job.product("train_vae").representation
    if representation.keeps_columns:
        raise InputError(
            f"There is no column {given[0]!r}, and no latent of that name either: this data's "
            "columns are its latents. Name a column as the nuisance."
        )
    names, tags, found = representation.names([]), representation.tags(job.latents()), {}
    for name, _, tag in (own.partition("@") for own in given):
        if name not in names:
            raise unknown_name("latent", name, names)
        latent = names.index(name)
        if not tags[latent].startswith(tag):
            raise InputError(
                f"{name}@{tag} is a latent of other data, other settings or another seed. Run "
                "without it, and take the name from that report."
            )
        found[name] = latent, tag, tags[latent]
    return found
