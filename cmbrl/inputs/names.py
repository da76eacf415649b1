"""Match the names of columns, classes and domains, whatever their letter case or spacing."""

import re
import unicodedata
from collections.abc import Iterable

from cmbrl.errors import InputError, listing, unknown_name

NUMBER = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"
PADDED = r"0[0-9].*"
"""A code with a leading zero. 042 and 0042 are different codes."""
MAX_DIGITS = 15
"""Beyond that, two identifiers could round to one number."""
MISSING = ("", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "#n/a", "<na>")
NO_NUMBER = ("-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "none", "missing")
"""Missing among numbers or dates, but a category like any other among words."""
_WHOLE_FLOAT = re.compile(r"-?[0-9]+\.0")


def key_of(value: object) -> str:
    """Give every spelling of a name one key: `Yes ` and `yes`, or `1.0` and `1`."""
    key = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
    return key[:-2] if _WHOLE_FLOAT.fullmatch(key) else key.removesuffix(" 00:00:00")


def _number_in(key: str) -> float | None:
    return float(key) if len(key) <= MAX_DIGITS and re.fullmatch(NUMBER, key) else None


class Names:
    """Finds a name as it is spelt, or else in another case or spacing, or as the same number."""

    def __init__(self, kind: str, known: Iterable[str]) -> None:
        self.kind, self.known = kind, list(known)
        self.by_key: dict[str, list[str]] = {}
        for name in self.known:
            self.by_key.setdefault(key_of(name), []).append(name)

    def get(self, name: str) -> str | None:
        key = key_of(name)
        alike = self.by_key.get(key, [])
        if name in alike:
            return name
        if not alike and (number := _number_in(key)) is not None:
            alike = [known for known in self.known if _number_in(key_of(known)) == number]
        if len(alike) > 1:
            raise InputError(f"The {self.kind} {name!r} could be any of {listing(alike)}.")
        return alike[0] if alike else None

    def find(self, name: str) -> str:
        found = self.get(name)
        if found is None:
            raise unknown_name(self.kind, name, self.known)
        return found
