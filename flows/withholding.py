"""Keep from Prefect and MLflow the errors of reading the data, which may quote a cell or a file.

Later steps see only numbers, so their errors are shared.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from cmbrl.errors import InputError

T = TypeVar("T")
WITHHELD = "The data was refused. The reason may quote it, so it is shown only locally."
_NOTE = "This was raised while the data was read."


@contextmanager
def reading_data() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(_NOTE)
        raise


def may_quote_data(error: BaseException) -> bool:
    return _NOTE in getattr(error, "__notes__", ())


def withholding(work: Callable[[], T], errors: list[BaseException]) -> T:
    """Run work in Prefect's sight. Its error goes to the list, and to Prefect without the data."""
    try:
        return work()
    except BaseException as error:
        errors.append(error)
        if not may_quote_data(error):
            raise
    raise InputError(WITHHELD)
