"""Every option and command that a report advises, ready to paste into a shell.

A sentence that names options is one change to the run's command: what follows "without" is taken
out of it, and the rest is added. In a whole command, MODEL, ROWS, DATA and DIR stand for the user's
paths, and COL for a column that only they know.
tests/evaluation/test_advice.py runs every line of this file, and all that it advises.
"""

import re
import shlex

from cmbrl.io.cells import Names
from cmbrl.report.wording import joined
from cmbrl.storage.records import Json

Option = tuple[str, ...]
"""A flag, and its value if it takes one."""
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


class Advice:
    """Words the advice for one run or evaluation, from the `data` of its metrics.json."""

    audit = f"Check the inputs for changes with {code(('cmbrl', 'audit', 'MODEL', 'ROWS'))}."

    def __init__(self, data: Json) -> None:
        self.data = data

    def given(self, *options: str, column: str | None = None) -> list[Option]:
        """List those of the options that the run was given, or that it was given for a column."""
        values = self.data.get("options", {})
        found: list[Option] = [(f"--{o}", value) for o in options for value in values.get(o, [])]
        return [own for own in found if column is None or Names("column", [column]).get(own[1])]

    def _retrain(self, add: list[Option], *remove: Option) -> str:
        """Describe a change to the run. It changes the latents, so a tagged one is taken out."""
        remove += tuple(own for own in self.given("nuisance") if re.fullmatch(TAGGED, own[1]))
        parts = [f"with {code(*add)}"] if add else []
        if remove:
            parts.append(f"without {code(*remove)}")
        return f"train again {joined(parts)}"

    def _on_labelled_rows(self, command: str, *more: Option) -> str:
        target, people = ("--target", self.data.get("target") or "COL"), ("group", "weight")
        return code(("cmbrl", command, "MODEL", "ROWS"), target, *self.given(*people), *more)

    def adapt(self, goal: Json | None = None) -> str:
        """Advise adaptation, which with a goal also sets the threshold again."""
        asked = [(f"--{goal['name']}", f"{goal['value']:g}")] if goal else []
        command = self._on_labelled_rows("adapt", *asked, ("--out", "DIR"))
        which = "the original, unadapted model" if self.data.get("adapted") else "the model"
        return f"Adapt {which} with 50 or more labelled rows from where it is used: {command}."

    def score_more(self) -> str:
        return f"Score it on more labelled rows: {self._on_labelled_rows('evaluate')}."

    def compare(self, methods: list[str], has_domains: bool) -> str:
        if not has_domains:
            return f"To use that model, {self._with_method(methods[0], *self.given('learner'))}."
        roles = self.given("target", "domain", "group", "weight")
        both = ",".join(dict.fromkeys([*self.data["options"]["method"], *methods]))
        command = code(("cmbrl", "sweep", "DATA"), *roles, ("--methods", both), ("--out", "DIR"))
        return f"To compare them on every domain, add your other data options to {command}."

    def _positive(self, label: str) -> list[Option]:
        """Name the positive class if it was a guess, since a threshold would then be refused."""
        return [] if self.data["positive_is_known"] else [("--positive", label)]

    def name_positive(self) -> str:
        change = self._retrain(self._positive(self.data["classes"][0]))
        return f"If it is the other class, {change}."

    def threshold(self, value: float) -> str:
        """Give only the options, for a sentence of the caller's."""
        return code(*self._positive(self.data["classes"][1]), ("--threshold", f"{value:.3g}"))

    def catch_more(self, label: str) -> str:
        """Advise a goal, for a model of two classes that has no threshold."""
        is_negative = self.data["positive_is_known"] and label == self.data["classes"][0]
        goal = ("--specificity" if is_negative else "--sensitivity", "0.8")
        change = self._retrain([*self._positive(label), goal])
        return f"Use its probabilities or, to find 80% of that class, {change}."

    def drop(self, column: str) -> str:
        """Give a clause that drops a column. An array's cannot be dropped, nor can the only one."""
        if self.data["columns"] < 2 or not self.data["is_table"]:
            return "train on data that lacks it"
        others = self.given("keep", "text", "categorical", column=column)
        return self._retrain([("--drop", column)], *others)

    def keep(self, column: str) -> str | None:
        """Give a clause that keeps a column, or None if it has another role or is kept already."""
        taken = self.given("target", "domain", "group", "weight", "nuisance", "keep", column=column)
        if taken or not self.data.get("inputs"):
            return None
        return self._retrain([("--keep", column)], *self.given("drop", column=column))

    def strike(self, tagged: str) -> str:
        return f"add {code(('--nuisance', tagged))}"

    def remove(self, suspect: Json, latents: list[Json]) -> str:
        """Say how to stop the model from relying on a finding or on a lost link."""
        column, tags = suspect["column"], {own["name"]: own["strike"] for own in latents}
        if column is None:
            tag = tags.get(suspect["name"])
            how = self.strike(tag) if tag else "add a training domain in which it predicts nothing"
        elif self.data["inputs"].get(column) in ("number", "category") and self.data["columns"] > 1:
            how = self._retrain([("--nuisance", column)], *self.given("keep", column=column))
        else:
            how = self.drop(column)
        return f"If {suspect['name']!r} is not a cause of the label, {how}."

    def remove_concept(self, concept: Json) -> str:
        """Say how to stop the model from relying on an entry of its reliance."""
        if concept["kind"] == "column":
            return self.remove({"name": concept["name"], "column": concept["name"]}, [])
        option = ("--nuisance", concept["nuisance"])
        text = f"If {concept['name']!r} is not a cause of the label, {self._retrain([option])}."
        return "It is named as a nuisance already." if option in self.given("nuisance") else text

    def balance_domains(self) -> str:
        """Advise making the domain a nuisance. Empty if it is one."""
        option = ("--nuisance", "property:domain")
        text = f"If that comes from how the rows were collected, {self._retrain([option])}."
        return "" if option in self.given("nuisance") else text

    def name_nuisance(self) -> str:
        if self.data["is_table"]:
            return f"If you know of a shortcut, name its column with {code(('--nuisance', 'COL'))}."
        return "If you know of a shortcut, name it as a nuisance, as docs/concepts.md shows."

    def name_domain(self) -> str:
        if self.data["target"] and not self.given("domain"):
            return f"If a column names each row's source, {self._retrain([('--domain', 'COL')])}."
        return "Add rows from more domains."

    def name_group(self) -> str:
        if self.data["target"] and not self.given("group"):
            return f"If a column names the subject, {self._retrain([('--group', 'COL')])}."
        return "Give all the rows of one subject the same group."

    def hold_out(self) -> str:
        if (domain := self.data["spare_domain"]) is None:
            return "To test it, collect rows of other people in a new domain."
        return f"To test these settings, {self._retrain([('--test-domain', domain)])}."

    def fit_references(self) -> str:
        return f"To compare it, {self._retrain([], ('--no-references',))}."

    def _with_method(self, method: str, *remove: Option) -> str:
        earlier = [own for own in self.given("method") if own[1] != "cmbrl"]
        return self._retrain([("--method", method)], *earlier, *remove)

    def search(self) -> str:
        if self.data["options"]["method"] == ["cmbrl"]:
            return f"To find shortcuts, {self._retrain([('--set', 'predictor.correction=true')])}."
        return f"To find shortcuts, {self._with_method('cmbrl')}."
