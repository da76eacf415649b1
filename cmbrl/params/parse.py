"""Check users' values against the schema. Keys are dotted (`latent.steps`) or nested."""

import json
import math
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import Field, dataclass, fields, is_dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, get_args, get_origin

from cmbrl.errors import InputError, unknown_name
from cmbrl.params.schema import PATH_KEYS, Options, Params
from cmbrl.utils.plugins import ImportPath, is_import_path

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
    ImportPath: "package.module:Name",
    Options: "a mapping of names to plain values",
}
OPTIONS_KEY = "predictor.options"
_CONSTANTS = {"none": None, "null": None, "true": True, "false": False}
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
        if {str, _NAME_LIST} <= {*self.options}:  # One name, or none, has one spelling.
            names = _as(_NAME_LIST, value)
            if isinstance(names, tuple):
                return names if len(names) > 1 else next(iter(names), None)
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
        is_number = not isinstance(value, str | None)
        return not is_number or all(_BOUNDS[name](value, limit) for name, limit in bounds)


def _options(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif get_origin(annotation) in (None, tuple):
        yield annotation
    else:
        for member in get_args(annotation):
            yield from _options(member)


def _as(option: Any, value: object) -> object:
    """Convert a value, or its spelling on the command line, to that word or type, or refuse it."""
    word = str(value).strip().lower()
    if isinstance(option, str):
        return option if word == option else _REFUSED
    if option == Options:
        return _as_options(value)
    if option is ImportPath:
        return str(value).strip() if is_import_path(str(value).strip()) else _REFUSED
    if option == _NAME_LIST:
        several = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
        names: Any = value if several else [] if value is None else [value]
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


def _as_options(value: Any) -> object:
    try:
        pairs = dict(json.loads(value) if isinstance(value, str) else value or {})
        return tuple(sorted((str(name), _plain(item)) for name, item in pairs.items()))
    except (TypeError, ValueError):
        return _REFUSED


def _plain(value: Any) -> object:
    """Return a value that can be hashed and stored as JSON. Text is read as what it spells."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, str):
        numbers = (_as(int, value) if "." not in value else _REFUSED, _as(float, value))
        spelt = _CONSTANTS.get(value.lower(), value)
        return next((number for number in numbers if number is not _REFUSED), spelt)
    value = value.item() if hasattr(value, "item") else value  # A number of NumPy's.
    if not isinstance(value, bool | int | float | None):
        raise TypeError(value)
    return value


def _specs(section: Any, prefix: str = "") -> Iterator[Spec]:
    for field in fields(section):
        if is_dataclass(field.type):
            yield from _specs(field.type, f"{field.name}.")
        else:
            yield Spec(prefix + field.name, field)


SPECS = {spec.key: spec for spec in _specs(Params)}
SECTIONS = [field.name for field in fields(Params) if is_dataclass(field.type)]


def value_of(params: Params, key: str) -> Any:
    """Look up a key that `override` accepts."""
    if key in SPECS:
        return operator.attrgetter(key)(params)
    return dict(params.predictor.options)[key.removeprefix(f"{OPTIONS_KEY}.")]


def flatten(params: Params) -> dict[str, Any]:
    return {key: operator.attrgetter(key)(params) for key in SPECS}


def dotted(values: Mapping[Any, object]) -> Iterator[tuple[str, object]]:
    """Yield each value under its dotted key, whether it was given so or in a section."""
    for key, value in values.items():
        if key not in SECTIONS:
            yield str(key), value
        elif isinstance(value, Mapping):
            yield from ((f"{key}.{name}", item) for name, item in value.items())
        elif value is not None:
            raise InputError(f"{key} is a section of parameters, so it cannot be {value!r}.")


def override(params: Params, values: Mapping[Any, object]) -> Params:
    """Replace some values of `params`. An unknown key or a bad value is an `InputError`."""
    for key, value in dotted(values):
        if key.startswith(f"{OPTIONS_KEY}."):
            option = key.removeprefix(f"{OPTIONS_KEY}.")
            key, value = OPTIONS_KEY, {**dict(params.predictor.options), option: value}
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


def without_folders(params: Params) -> dict[str, Any]:
    """List the parameters, with only the last part of each path. A name on a hub stays whole."""
    values = flatten(params) | {"data.folder": None}
    values["data.nuisance"] = [_file_name(name) for name in params.data.nuisance]
    values["predictor.options"] = tuple((k, _file_name(v)) for k, v in params.predictor.options)
    for key in PATH_KEYS:
        if value := values[key]:
            on_hub = key.endswith(("backbone", "model")) and re.fullmatch(
                r"[\w-][\w.-]*/[\w.-]+", value
            )
            if not on_hub or Path(value).exists():
                values[key] = PureWindowsPath(value).name or "data"  # It splits at / and at \.
    return values


def _file_name(value: Any) -> Any:
    """Shorten a value that is a path. Any other stays as it is, such as the column mg/dl."""
    is_path = isinstance(value, str) and (PureWindowsPath(value).anchor or os.path.isfile(value))
    return PureWindowsPath(value).name if is_path else value
