"""The public surface as lines of text: names, arguments, flags, JSON keys, columns and kinds of figure.

`python tests/surface.py > tests/released/COMMIT.txt` records a release.
"""

import contextlib
import inspect
import io
import json
import re
import tempfile
import warnings
from pathlib import Path

import typer
from families import tiny, word_tokenizer

import circuits
from circuits import cli

PACKAGES = ("circuits", "circuits.handbuilt", "circuits.cost", "circuits.limits")


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{name} requires ({', '.join(p.name for p in parameters if p.default is p.empty)})"
    for index, parameter in enumerate(parameters):
        yield f"{name} takes {parameter.name}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at {index}"
        if parameter.default is not parameter.empty:
            yield f"{name} defaults {parameter.name} to {parameter.default!r}"


def names():
    for package in PACKAGES:
        module = __import__(package, fromlist=["__all__"])
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{package} has {name}"
            if isinstance(value, type) and issubclass(value, Exception):
                yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:])
            elif callable(value) and not hasattr(value, "to_dict"):  # Results are made by the library alone.
                yield from signature(f"{package}.{name}", value)
    yield from signature("circuits.Task.from_prompts", circuits.Task.from_prompts)


def flags():
    for name, command in typer.main.get_command(cli.app).commands.items():
        annotations = inspect.unwrap(command.callback).__annotations__
        yield f"command {name} requires ({', '.join(p.name for p in command.params if p.required)})"
        for parameter in command.params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"command {name} takes {flag}"
            yield f"command {name} defaults {parameter.opts[0]} to {parameter.default!r}"
            for choices in re.findall(r"Literal\[(.*?)]", str(annotations[parameter.name])):
                yield from (f"command {name} takes {parameter.opts[0]} {one}" for one in choices.split(", "))


def keys(path, value):
    if isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{re.sub(r'^L[0-9]+H[0-9]+$', 'HEAD', key)}"
            yield inner
            yield from keys(inner, item)
    elif isinstance(value, list):
        for item in value:
            yield from keys(f"{path}[]", item)


def printed(folder):
    model, text, pairs = folder / "model", folder / "text", folder / "pairs"
    for arguments in (
        ["report", "toy", "-o", folder / "r.html"],
        ["report", model, "-o", folder / "r.html", "--text", text, "--early", 5, "--late", 20, "--sequences", 4],
        ["confirm", "toy"],
        ["heads", "toy"],
        ["heads", model, "--text", text],
        ["patch", model, pairs, "--top", 2],
        ["patch", model, pairs, "--site", "resid"],
        ["toy"],
        ["selftest"],
        ["train", "-o", folder / "trained", "--steps", 1],
        ["survey", "toy", folder / "missing"],
        ["reach", "toy"],
        ["cost", "gpt3", "--measure"],
    ):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            assert cli.main([*map(str, arguments), "--json"]) == 0
        yield from keys(f"json {arguments[0]} ", json.loads(out.getvalue()))


def results(folder):
    toy, model = circuits.load("toy"), circuits.load(folder / "model")
    task = circuits.induction_task(toy, n_sequences=2)
    yield from (f"Task has {name}" for name in dir(task) if name[0] != "_")
    yield from (f"Planted has {name}" for name in dir(circuits.handbuilt.planted("toy")) if name[0] != "_")
    for name, result in {
        "score_heads": circuits.score_heads(toy),
        "attention": circuits.attention(toy, "L0H0"),
        "confirm": circuits.confirm(toy),
        "report": circuits.report(toy),
        "patch_heads": circuits.patch_heads(toy, task, top=1),
        "patch_senders": circuits.patch_senders(toy, task, "L1H0"),
        "ablate": circuits.ablate(toy, task, "L0H0"),
        "patch_path": circuits.patch_path(toy, task, "L0H0", "L1H0"),
        "logit_attribution": circuits.logit_attribution(toy, task),
        "composition": circuits.composition(toy),
        "ov_copying": circuits.ov_copying(toy),
        "in_context_score": circuits.in_context_score(model, "A" + " B C" * 20, heads="L1H0", early=5, late=20),
        "reach": circuits.reach(toy),
        "train": circuits.train(folder / "run", steps=1),
        "run_survey": circuits.run_survey([f"{folder / 'run'}@step{step}" for step in (0, 1)]),
        "run_toy": circuits.handbuilt.run_toy(),
        "estimate": circuits.cost.estimate("gpt3"),
        "rank_collapse": circuits.limits.rank_collapse(),
    }.items():
        yield from (f"result of {name} has {attribute}" for attribute in dir(result) if attribute[0] != "_")
        yield from keys(f"result of {name} ", result.to_dict())
        yield from (f"result of {name} has column {column}" for column in result.to_frame())
        try:
            result.plot("?")
        except circuits.CircuitsError as error:
            kinds = re.search("one of (.*), not", str(error))[1].split(", ")
        yield from (f"result of {name} draws {kind}" for kind in kinds)
        yield f"result of {name} draws {kinds[0]} by default"


def surface():
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        folder = Path(name)
        tiny("gpt2").save_pretrained(folder / "model")
        word_tokenizer().save_pretrained(folder / "model")
        (folder / "text").write_text("A B C" + " Mary John" * 20)
        (folder / "pairs").write_text("clean,corrupt,answer,wrong_answer\nA B,A C,Mary,John\n")
        return {*names(), *flags(), *printed(folder), *results(folder)}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
