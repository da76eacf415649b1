"""Every option and command that a report advises, ready to paste into a shell.

`data` is that of metrics.json. A sentence that names options is one change to the run's command:
what follows "without" is taken out of it, and the rest is added. In a whole command, MODEL, ROWS,
DATA and DIR stand for the user's paths, and COL for a column that only they know.
tests/evaluation/test_advice.py runs every line of this file, and all that it advises.
"""

import re
import shlex

from cmbrl.io.cells import Names
from cmbrl.report.wording import joined
from cmbrl.storage.records import Json

Option = tuple[str, ...]
"""A flag, and its value if it takes one."""
EXAMPLE_GOAL = 0.8
CODE = r"(?s)(`+)((?:--|cmbrl ).*?)\1"
"""Finds what `code` wrote."""
TAGGED = r"(?i)\s*z[0-9]+@[0-9a-f]+\s*"
"""The name of a latent with its tag."""


def code(*options: Option) -> str:
    """Quote for the shell, between more backticks than any name holds, as Markdown does."""
    text = " ".join(
        ("=" if own[-1].startswith("-") else " ").join(map(shlex.quote, own)) for own in options
    )
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{text}{fence}"


def given(data: Json, option: str) -> list[str]:
    """List the values that the run was given for an option, as the user spelt them."""
    return list(data.get("options", {}).get(option, []))


def given_for(data: Json, column: str, *options: str) -> list[Option]:
    """List those of the options that the run was given for this column."""
    names = Names("column", [column])
    return [(f"--{o}", name) for o in options for name in given(data, o) if names.get(name)]


def _retrain(data: Json, add: list[Option], remove: list[Option] | None = None) -> str:
    """Describe a change to the run. It changes the latents, so a tagged one must be taken out."""
    tagged = [
        ("--nuisance", name) for name in given(data, "nuisance") if re.fullmatch(TAGGED, name)
    ]
    remove = [*(remove or []), *tagged]
    parts = [f"with {code(*add)}"] if add else []
    if remove:
        parts.append(f"without {code(*remove)}")
    return f"train again {joined(parts)}"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def audit() -> str:
    return f"Check the inputs for changes with {code(('cmbrl', 'audit', 'MODEL', 'ROWS'))}."


def _on_labelled_rows(command: str, data: Json, *more: Option) -> str:
    target = ("--target", data.get("target") or "COL")
    people = [(f"--{o}", name) for o in ("group", "weight") for name in given(data, o)]
    return code(("cmbrl", command, "MODEL", "ROWS"), target, *people, *more)


def adapt(data: Json, goal: Json | None = None) -> str:
    """Advise adaptation, which with a goal also sets the threshold again."""
    asked = [(f"--{goal['name']}", f"{goal['value']:g}")] if goal else []
    command = _on_labelled_rows("adapt", data, *asked, ("--out", "DIR"))
    which = "the original, unadapted model" if data.get("adapted") else "the model"
    return f"Adapt {which} with 50 or more labelled rows from where it is used: {command}."


def score_more(data: Json) -> str:
    return f"Score it on more labelled rows: {_on_labelled_rows('evaluate', data)}."


def compare(data: Json, methods: list[str], has_domains: bool) -> str:
    if not has_domains:
        learner = [("--learner", name) for name in given(data, "learner")]
        return _sentence(f"to use that model, {_with_method(data, methods[0], *learner)}")
    roles = [
        (f"--{o}", name) for o in ("target", "domain", "group", "weight") for name in given(data, o)
    ]
    both = ",".join(dict.fromkeys([*given(data, "method"), *methods]))
    command = code(("cmbrl", "sweep", "DATA"), *roles, ("--methods", both), ("--out", "DIR"))
    return f"To compare them on every domain, add your other data options to {command}."


def _positive(data: Json, label: str) -> list[Option]:
    """Name the positive class if it was a guess, since a threshold would then be refused."""
    return [] if data["positive_is_known"] else [("--positive", label)]


def name_positive(data: Json) -> str:
    return _sentence(
        f"if it is the other class, {_retrain(data, _positive(data, data['classes'][0]))}"
    )


def threshold(data: Json, value: float) -> str:
    """Give only the options, for a sentence of the caller's."""
    return code(*_positive(data, data["classes"][1]), ("--threshold", f"{value:.3g}"))


def catch_more(data: Json, label: str) -> str:
    """Advise a goal, for a model of two classes that has no threshold."""
    is_negative = data["positive_is_known"] and label == data["classes"][0]
    goal = ("--specificity" if is_negative else "--sensitivity", str(EXAMPLE_GOAL))
    change = _retrain(data, [*_positive(data, label), goal])
    return f"Use its probabilities or, to find {EXAMPLE_GOAL:.0%} of that class, {change}."


def drop(data: Json, column: str) -> str:
    """Give a clause that drops a column. An array's cannot be dropped, nor can the only one."""
    if data["columns"] < 2 or not data["is_table"]:
        return "train on data that lacks it"
    others = given_for(data, column, "keep", "text", "categorical")
    return _retrain(data, [("--drop", column)], others)


def keep(data: Json, column: str) -> str | None:
    """Give a clause that keeps a column, or None if it has another role or is kept already."""
    taken = given_for(data, column, "target", "domain", "group", "weight", "nuisance", "keep")
    if taken or not data.get("inputs"):
        return None
    return _retrain(data, [("--keep", column)], given_for(data, column, "drop"))


def strike(tagged: str) -> str:
    return f"add {code(('--nuisance', tagged))}"


def remove(metrics: Json, suspect: Json) -> str:
    """Say how to stop the model from relying on a finding or on a lost link."""
    data, column = metrics["data"], suspect["column"]
    tags = {own["name"]: own["strike"] for own in metrics["latents"]}
    if column is None:
        tagged = tags.get(suspect["name"])
        how = strike(tagged) if tagged else "add a training domain in which it predicts nothing"
    elif data["inputs"].get(column) in ("number", "category") and data["columns"] > 1:
        how = _retrain(data, [("--nuisance", column)], given_for(data, column, "keep"))
    else:
        how = drop(data, column)
    return f"If {suspect['name']!r} is not a cause of the label, {how}."


def name_nuisance(data: Json) -> str:
    if data["is_table"]:
        return f"If you know of a shortcut, name its column with {code(('--nuisance', 'COL'))}."
    return "If you know of a shortcut, name it as a nuisance, as docs/nuisances.md shows."


def name_domain(data: Json) -> str:
    if data.get("target") and not given(data, "domain"):
        return _sentence(
            f"if a column names each row's source, {_retrain(data, [('--domain', 'COL')])}"
        )
    return "Add rows from more domains."


def name_group(data: Json) -> str:
    if data.get("target") and not given(data, "group"):
        return _sentence(f"if a column names the subject, {_retrain(data, [('--group', 'COL')])}")
    return "Give all the rows of one subject the same group."


def hold_out(data: Json) -> str:
    if (domain := data["spare_domain"]) is None:
        return "To test it, collect rows of other people in a new domain."
    return _sentence(f"to test these settings, {_retrain(data, [('--test-domain', domain)])}")


def fit_references(data: Json) -> str:
    return _sentence(_retrain(data, [], [("--no-references",)]))


def _with_method(data: Json, method: str, *remove: Option) -> str:
    earlier = [("--method", name) for name in given(data, "method") if name != "cmbrl"]
    return _retrain(data, [("--method", method)], [*earlier, *remove])


def search(data: Json) -> str:
    if given(data, "method") == ["cmbrl"]:
        return _sentence(_retrain(data, [("--set", "predictor.correction=true")]))
    return _sentence(_with_method(data, "cmbrl"))
