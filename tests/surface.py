"""Reads a list in `tests/released/`, of what a release's user docs show, and finds what of it has been lost.

A list is made of sections. A section's first line gives its subject, and must run without an error:

    >>> EXPRESSION          The subject is the value of this Python, which may use the names in `example_inputs`.
    $ circuits ARGUMENTS    The subject is what this command prints with `--json`.

Each further line claims something about the subject:

    has NAME...             It has these attributes, or keys.
    has a.b: NAME...        So has its `a.b`. Where that passes through a list, one item with the name is enough.
    call f(a, b=, *, c=1)   Its function `f` takes these arguments, those before `*` in this order, and needs no other.
                            `b=` is optional, and `c=1` has this default.
    draws KIND...           It is a result with these kinds of figure, of which the first is the default.
    columns NAME...         Its `to_frame()` has these columns.
    takes --FLAG...         The command has these flags. `--flag=1` has this default.
    writes PATTERN          It wrote a JSON or safetensors file, which is the subject from here on.

Empty lines, and those that start with `#`, are ignored.
"""

import contextlib
import inspect
import io
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import typer
from families import tiny, word_tokenizer
from safetensors.numpy import load_file

import circuits
from circuits import cli
from circuits.handbuilt import Copy, Head, Mlp, build, planted


@dataclass
class Section:
    heading: str
    claims: list[str] = field(default_factory=list)


def read_sections(text):
    sections = []
    for line in text.splitlines():
        if line.startswith((">>> ", "$ ")):
            sections.append(Section(line))
        elif line and not line.startswith("#"):
            sections[-1].claims.append(line)
    return sections


def write_example_files(folder):
    """Write the files that a list may name: the models `tiny` and `backup`, `book.txt` and `pairs.csv`."""
    tiny("gpt2").save_pretrained(folder / "tiny")
    word_tokenizer().save_pretrained(folder / "tiny")
    circuits.save(planted("backup").model, folder / "backup")
    (folder / "book.txt").write_text("A B C" + " Mary John" * 20)
    (folder / "pairs.csv").write_text("clean,corrupt,answer,wrong_answer\nA B,A C,Mary,John\nB B,B C,Mary,John\n")


def example_inputs(folder):
    """Return the names that a list's expressions may use. `task` is for `toy`, and `prompts` is for `tiny`."""
    toy = circuits.load("toy")
    tiny_model = circuits.load(folder / "tiny")
    return {
        "circuits": circuits,
        "toy": toy,
        "task": circuits.induction_task(toy),
        "tiny": tiny_model,
        "prompts": circuits.Task.from_prompts(tiny_model, folder / "pairs.csv"),
        "with_mlp": build({"token": 8, "position": 8}, [[Head(), Mlp(Copy("token", "token"))]]),
        "text": (folder / "book.txt").read_text(),
    }


def find_losses(section, inputs):
    """Run a section in the current folder, and return a line for each of its claims that does not hold."""
    prompt, source = section.heading.split(" ", 1)
    command_name = None
    if prompt == "$":
        _, *arguments = shlex.split(source)
        command_name = arguments[0]
        subject = printed_json(arguments)
    else:
        subject = eval(source, dict(inputs))

    losses = []
    for claim in section.claims:
        verb, rest = claim.split(" ", 1)
        lost = []
        match verb:
            case "has":
                lost = lost_names(subject, rest)
            case "call":
                lost = lost_arguments(subject, rest)
            case "draws":
                lost = lost_figures(subject, rest.split())
            case "columns":
                lost = [column for column in rest.split() if column not in subject.to_frame()]
            case "takes":
                lost = lost_flags(command_name, rest.split())
            case "writes":
                subject = read_stored_file(rest)
            case _:
                raise ValueError(f"this line is no claim: {claim}")
        if lost:
            losses.append(f"{', '.join(lost)} of: {claim}")
    return losses


def printed_json(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        status = cli.main([*arguments, "--json"])
    assert status == 0, f"the command ended with status {status}"
    return json.loads(stdout.getvalue())


def read_stored_file(pattern):
    paths = sorted(Path().glob(pattern))
    assert paths, f"no file {pattern} was written"
    if paths[0].suffix == ".safetensors":
        return load_file(paths[0])
    return json.loads(paths[0].read_text())


def has_path(value, path):
    """Return whether a chain of keys or attributes can be followed from the value, or from one item of a list."""
    if not path:
        return True
    name, *rest = path
    if isinstance(value, Mapping):
        return name in value and has_path(value[name], rest)
    if type(value) in (list, tuple):
        return any(has_path(item, path) for item in value)
    return hasattr(value, name) and has_path(getattr(value, name), rest)


def lost_names(subject, claim):
    parent, _, names = claim.rpartition(": ")
    path = parent.split(".") if parent else []
    return [name for name in names.split() if not has_path(subject, [*path, name])]


def lost_arguments(subject, call):
    """Return what a documented call, such as "f(a, b=, *, c=1)", can no longer rely on."""
    function_name, documented = call.removesuffix(")").split("(")
    if not hasattr(subject, function_name):
        return [function_name]
    parameters = inspect.signature(getattr(subject, function_name)).parameters
    by_position = [name for name, parameter in parameters.items() if parameter.kind != parameter.KEYWORD_ONLY]
    arguments = documented.split(", ") if documented else []
    n_positional = arguments.index("*") if "*" in arguments else len(arguments)

    lost = []
    for position, argument in enumerate(arguments):
        if argument == "*":
            continue
        name, _, default = argument.partition("=")
        if name not in parameters:
            lost.append(name)
        elif position < n_positional and by_position[position : position + 1] != [name]:
            lost.append(f"the position of {name}")
        elif default and str(parameters[name].default) != default:
            lost.append(f"the default of {name}")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            lost.append(f"calling without {name}")
    return lost


def lost_figures(result, kinds):
    """Return the kinds that a result cannot draw, and what it lacks of that which every result has."""
    lost = lost_names(result, "to_dict to_frame provenance")
    for kind in kinds:
        try:
            result.plot(kind=kind)
        except circuits.CircuitsError:
            lost.append(kind)
    if kinds[0] not in lost and result.plot().to_json() != result.plot(kinds[0]).to_json():
        lost.append(f"{kinds[0]} as the default")
    return lost


def lost_flags(command_name, flags):
    default_of_flag = {}
    for parameter in typer.main.get_command(cli.app).commands[command_name].params:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            default_of_flag[flag] = str(parameter.default)

    lost = []
    for documented in flags:
        flag, _, default = documented.partition("=")
        if flag not in default_of_flag:
            lost.append(flag)
        elif default and default_of_flag[flag] != default:
            lost.append(f"the default of {flag}")
    return lost
