"""Check users' values against the schema. Keys are dotted (`latent.steps`) or nested."""

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, fields, is_dataclass, replace
from typing import Any, Literal, get_args, get_origin

from cmbrl.errors import InputError, unknown_name
from cmbrl.params.schema import Params

_BOUNDS = {
    "above": operator.gt,
    "at_least": operator.ge,
    "below": operator.lt,
    "at_most": operator.le,
}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAME_LIST = tuple[str, ...]
_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    _NAME_LIST: "a list of names",
}
_REFUSED = object()


@dataclass(frozen=True)
class Spec:
    """One parameter of the schema."""

    key: str
    field: Field[Any]

    @property
    def options(self) -> list[Any]:
        """The accepted words and types, words first."""
        return sorted(_options(self.field.type), key=lambda option: not isinstance(option, str))

    def parse(self, value: object) -> object:
        for option in self.options:
            parsed = _as(option, value)
            if parsed is not _REFUSED and self._within_bounds(parsed):
                return parsed
        raise InputError(f"{self.key} must be {self.describe()}, not {value!r}.")

    def describe(self) -> str:
        bounds = " and ".join(
            f"{name.replace('_', ' ')} {limit:,}"
            for name, limit in self.field.metadata["bounds"].items()
        )
        named = [
            repr(option) if isinstance(option, str) else _NAMES.get(option, "null")
            for option in self.options
        ]
        return " or ".join(named) + (f" ({bounds})" if bounds else "")

    def _within_bounds(self, value: Any) -> bool:
        bounds = self.field.metadata["bounds"].items()
        return isinstance(value, str) or all(_BOUNDS[name](value, limit) for name, limit in bounds)


def _options(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif get_origin(annotation) in (None, tuple):
        yield annotation
    else:
        for member in get_args(annotation):
            yield from _options(member)


def _as(option: Any, value: object) -> object:
    """`value` as that word or type, or `_REFUSED`. Text is read as the command line gives it."""
    word = str(value).strip().lower()
    if isinstance(option, str):
        return option if word == option else _REFUSED
    if option == _NAME_LIST:
        names = value if isinstance(value, list | tuple) else [] if value is None else [value]
        parsed = tuple(_as(str, name) for name in names)
        return _REFUSED if _REFUSED in parsed else parsed
    if value is None or option is type(None):
        return None if value is None and option is type(None) else _REFUSED
    if isinstance(value, Mapping | list | tuple):
        return _REFUSED
    if option is bool:
        return _TRUTH.get(word, _REFUSED)
    if option is str:
        return str(value)
    try:
        number = float(word)
    except ValueError:
        return _REFUSED
    if option is int:
        return (int(word) if word.isdecimal() else int(number)) if number.is_integer() else _REFUSED
    return number if math.isfinite(number) else _REFUSED


def _specs(section: Any, prefix: str = "") -> Iterator[Spec]:
    for field in fields(section):
        if is_dataclass(field.type):
            yield from _specs(field.type, f"{field.name}.")
        else:
            yield Spec(prefix + field.name, field)


SPECS = {spec.key: spec for spec in _specs(Params)}
SECTIONS = [field.name for field in fields(Params) if is_dataclass(field.type)]


def flatten(params: Params) -> dict[str, Any]:
    return {key: operator.attrgetter(key)(params) for key in SPECS}


def _dotted(values: Mapping[Any, object]) -> Iterator[tuple[str, object]]:
    for key, value in values.items():
        if key not in SECTIONS:
            yield str(key), value
        elif isinstance(value, Mapping):
            yield from ((f"{key}.{name}", item) for name, item in value.items())
        elif value is not None:
            raise InputError(f"{key} is a section of parameters, so it cannot be {value!r}.")


def override(params: Params, values: Mapping[Any, object]) -> Params:
    """`params` with some values replaced. An unknown key or a bad value is an `InputError`."""
    for key, value in _dotted(values):
        if key not in SPECS:
            section = key.partition(".")[0]
            siblings = [known for known in SPECS if known.startswith(f"{section}.")]
            raise unknown_name("parameter", key, siblings or SPECS)
        section, _, name = key.rpartition(".")
        change: dict[str, Any] = {name: SPECS[key].parse(value)}
        if section:
            change = {section: replace(getattr(params, section), **change)}
        params = replace(params, **change)
    return params
