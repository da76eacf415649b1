"""Input past these limits is refused before any training. docs/data.md lists them."""

from cmbrl.errors import InputError

COLUMNS = 50_000
"""Of an array, or of a table once its categories and dates have become numbers."""
SPARSE_COLUMNS = 2**24
TESTED_LATENTS = 2_048
CELL_CHARACTERS = 2**26
CATEGORIES = 10_000
CLASSES = 1_000
DOMAINS = 1_000


def refuse_above(limit: int, count: int, what: str, cure: str) -> None:
    if count > limit:
        raise InputError(f"There are {count:,} {what}, and the limit is {limit:,}. {cure}")
