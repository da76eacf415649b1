"""Every option and command that a report advises is run, as the user would paste it."""

import ast
import html
import re
import shlex
import sys
from functools import cache
from pathlib import Path

import pytest

from cmbrl.flows.cli import build_parser, main
from cmbrl.flows.options import params_from
from cmbrl.flows.training import save_step
from cmbrl.report import advice
from cmbrl.report.run_verdict import run_verdict
from cmbrl.report.templates import _commands
from tests.evaluation.runs import AWKWARD, CASES, FAST, LEARNER, case, run, source

REPORT = Path(advice.__file__).parent


def advised(name):
    """List a case's advice. Some cases also get what the page's templates add."""
    metrics = case(name).evaluation.metrics
    data, found = metrics["data"], run_verdict(metrics)
    texts = [*found.remarks, *(concern.cure for concern in found.concerns)]
    if name in ("rare, a guess", "reversed latent", "array"):
        page = advice.Advice(data)
        texts += [page.name_nuisance(), page.threshold(0.25)]
        texts += [page.strike(own["strike"]) for own in metrics["latents"][:1] if own["strike"]]
    return texts


def spans(text):
    """Give each span of code as a shell would split it, with whether it follows "without"."""
    return [
        (shlex.split(own[2]), text[: own.start()].endswith("without "))
        for own in re.finditer(advice.CODE, text)
    ]


def changed(options, changes):
    options = list(options)
    for words, is_removed in changes:
        if is_removed:
            starts = [i for i in range(len(options)) if options[i : i + len(words)] == words]
            assert starts, f"{words} was not given"
            del options[starts[0] : starts[0] + len(words)]
        else:
            options += words
    return options


def options_of(name):
    return [*LEARNER, *shlex.split(CASES[name][1])]


def changes_to_the_run(name):
    """Give the options after each change that is advised. "Without" joins the one before it."""
    options = options_of(name)
    for text in advised(name):
        for sentence in re.split(r"(?<=`\.) ", text):
            if changes := [own for own in spans(sentence) if own[0][0] != "cmbrl"]:
                for words in (words for words, is_removed in changes if not is_removed):
                    assert shlex.join(words) not in shlex.join(options), "It was already given."
                yield changed(options, changes)


def commands(name):
    return [words for text in advised(name) for words, _ in spans(text) if words[0] == "cmbrl"]


def parameters(options):
    return params_from(build_parser().parse_args(["run", "data", "--out=out", *options]))


@pytest.mark.parametrize("name", CASES)
def test_each_advised_option_trains(name):
    columns = {"--domain": "site", "--group": "patient", "--nuisance": "b"}
    for options in changes_to_the_run(name):
        options = [columns[options[i - 1]] if w == "COL" else w for i, w in enumerate(options)]
        assert parameters(options) != parameters(options_of(name))
        assert run(source(name), options, False, ()).evaluation.metrics["validation"]


@cache
def one_of_each_command():
    """Commands that differ only in their values are run once, with the first case that has them."""
    found = {}
    for name in CASES:
        for words in commands(name):
            found.setdefault((words[1], *(w for w in words if w.startswith("--"))), (name, words))
    return list(found.values())


def run_command(name, words, folder):
    save_step(case(name), "evaluate", folder / "run")
    paths = {"MODEL": folder / "run", "DIR": folder / "out"}
    paths |= dict.fromkeys(("ROWS", "DATA"), source(name))
    more = [*FAST, *LEARNER, "--seeds=1", "--test-domain=d"] * (words[1] == "sweep")
    assert main([*(str(paths.get(word, word)) for word in words[1:]), *more]) == 0


@pytest.mark.slow
def test_each_advised_command_runs(tmp_path):
    found = one_of_each_command()
    assert {words[1] for _, words in found} == {"audit", "adapt", "evaluate", "sweep"}
    for number, (name, words) in enumerate(found):
        run_command(name, words, tmp_path / str(number))


def test_the_cases_reach_all_advice():
    """So new advice fails here until a case in runs.py gives it, and the tests above run it."""
    for name in CASES:
        case(name)
    reached, before = set(), sys.gettrace()

    def trace(frame, *_):
        if frame.f_code.co_filename != advice.__file__:
            return None
        reached.add(frame.f_lineno)
        return trace

    sys.settrace(trace)
    try:
        for name in CASES:
            for words in commands(name):
                build_parser().parse_args(words[1:])
    finally:
        sys.settrace(before)
    tree = ast.parse(Path(advice.__file__).read_text())
    returns = [node for node in ast.walk(tree) if isinstance(node, ast.Return)]
    assert [ast.unparse(node) for node in returns if node.lineno not in reached] == []


def test_no_other_file_of_the_report_spells_an_option():
    def texts(file):
        if file.suffix == ".html":
            return re.findall("<code>(.*?)</code>", file.read_text(), re.DOTALL)
        nodes = list(ast.walk(ast.parse(file.read_text())))
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        constants = (n for n in nodes if isinstance(n, ast.Constant) and id(n) not in docstrings)
        return [node.value for node in constants if isinstance(node.value, str)]

    files = {*REPORT.glob("*.py"), *REPORT.glob("*.html")} - {Path(advice.__file__)}
    found = [(f.name, text) for f in files for text in texts(f) if re.search("--[a-z]", text)]
    assert found == []


def test_a_name_reaches_the_page_as_the_shell_needs_it():
    cure = run_verdict(case("copy").evaluation.metrics).concerns[0].cure
    first = html.unescape(re.findall("<code>(.*?)</code>", str(_commands(cure)))[0])
    assert shlex.split(first) == [f"--drop={AWKWARD}"]
    assert _commands("<b> `--drop '<i>'`") == "&lt;b&gt; <code>--drop &#39;&lt;i&gt;&#39;</code>"
