"""Every public function has a docstring that serves in `help()`, and its example runs."""

import doctest
import inspect
import re

import pytest

import circuits
from circuits.reporting.report import Report
from circuits.results import Result

PACKAGES = [circuits, circuits.cost, circuits.handbuilt, circuits.limits]
METHODS = [
    circuits.Task.from_prompts,
    circuits.Circuit.export,
    circuits.HeadScores.heads,
    Report.save,
    Result.to_dict,
    Result.to_frame,
    Result.plot,
]
# The classes that users construct. The others are results, which they only receive.
CLASSES = [circuits.Task, *(getattr(circuits.handbuilt, name) for name in ("Head", "Match", "Copy", "Mlp"))]


def public_functions():
    exported = [getattr(package, name) for package in PACKAGES for name in package.__all__]
    return [function for function in exported if inspect.isfunction(function)]


def section(docstring, heading):
    """The indented lines under `heading:`, or nothing."""
    found = re.search(rf"^{heading}:\n((?:    .*\n?|\n)+)", docstring, re.MULTILINE)
    return found[1] if found else ""


def missing_from_docstring(function):
    docstring = inspect.getdoc(function) or ""
    described = re.findall(r"^    \*{0,2}(\w+):", section(docstring, "Args"), re.MULTILINE)
    arguments = [name for name in inspect.signature(function).parameters if name != "self"]
    missing = [f"the argument {name}" for name in arguments if name not in described]
    missing += [f"an argument for the entry {name}" for name in described if name not in arguments]
    if not docstring.partition("\n")[0].endswith("."):
        missing.append("a first line that is a whole sentence")
    if not (inspect.isclass(function) or section(docstring, "Returns") or section(docstring, "Yields")):
        missing.append("Returns")
    if not section(docstring, "Caveats"):
        missing.append("Caveats")
    if not any(example.want for example in doctest.DocTestParser().get_examples(section(docstring, "Example"))):
        missing.append("an example with its output")
    return missing


SLOW_EXAMPLES = {"selftest"}
PUBLIC = pytest.mark.parametrize(
    "function",
    [
        pytest.param(function, id=name, marks=[pytest.mark.slow] if name in SLOW_EXAMPLES else [])
        for function in public_functions() + METHODS + CLASSES
        for name in [function.__qualname__]
    ],
)


@PUBLIC
def test_the_docstring_is_complete(function):
    assert missing_from_docstring(function) == []


@PUBLIC
def test_the_example_gives_what_it_shows(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(function), {}, function.__qualname__, None, 0)
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(example)
    assert outcome.attempted > 0
    assert outcome.failed == 0


def test_an_incomplete_docstring_is_noticed():
    def scale(vector, factor):
        """Scale a vector

        Args:
            vector: What is scaled.
            by: How much.
        """

    assert missing_from_docstring(scale) == [
        "the argument factor",
        "an argument for the entry by",
        "a first line that is a whole sentence",
        "Returns",
        "Caveats",
        "an example with its output",
    ]
