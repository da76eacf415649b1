"""params.yaml, read as DVC reads it (YAML 1.2), and written with a comment on every line."""

import json
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from cmbrl.errors import InputError
from cmbrl.params.parse import SECTIONS, SPECS, flatten, override
from cmbrl.params.schema import Options, Params

COMMENT_COLUMN = 34


def read_params(path: Path) -> Params:
    """Read and check a params.yaml.

    A parameter that the file leaves out has its default.
    """
    try:
        values = YAML(typ="safe", pure=True).load(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"The encoding of {path} is not UTF-8. Save it as UTF-8.") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"Line {mark.line + 1} of {path}" if mark else path
        problem = str(getattr(error, "problem", error)).splitlines()[0]
        raise InputError(f"{place} is not valid YAML: {problem}.") from None
    if not isinstance(values, Mapping | None):
        raise InputError(f"{path} must hold lines of the form `name: value`.")
    return override(Params(), values or {})


def render_params(params: Params) -> str:
    titles = {field.name: field.type.__doc__ for field in fields(Params) if field.name in SECTIONS}
    lines = []
    for key, value in flatten(params).items():
        section, _, name = key.rpartition(".")
        if section in titles:
            lines += ["", f"# {titles.pop(section)}", f"{section}:"]
        is_mapping = SPECS[key].field.type == Options
        entry = f"{'  ' * bool(section)}{name}: {_spelt(dict(value) if is_mapping else value)}"
        lines.append(f"{entry:{COMMENT_COLUMN - 2}}  # {SPECS[key].field.metadata['help']}")
    return "\n".join(lines) + "\n"


def _spelt(value: object) -> str:
    bare = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w./-]*", value, re.ASCII)
    if bare and str(value).lower() not in ("true", "false", "null"):
        return str(value)
    return json.dumps(value, ensure_ascii=False)
