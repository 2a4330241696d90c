"""Shortens the paths in a result to their base names, before it is shown in an HTML page or a figure.

Pages and figures are made to be shared, so they must name no folder of the user's machine: "/home/ann/runs/tuned" is
shown as "tuned".
"""

import os
import re
import shlex
from collections import defaultdict
from dataclasses import fields, is_dataclass, replace
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import Any, TypeVar

T = TypeVar("T")
_KEYS_WITH_PATHS = ("model", "adapters", "names", "document", "folder", "run")  # Fields or dict keys of a result.
# Command-line values such as "refs/pr/1" or "{a}/{b} =" are no paths.
_OPTIONS_WITHOUT_PATHS = ("--column", "--revision", "--clean", "--answer", "--corrupt", "--wrong-answer")
# The folders of an absolute path within a sentence, such as "/home/ann/", "~/runs/" or "C:\runs\".
_ABSOLUTE_FOLDERS = re.compile(r"(?<!\S)(?:~|[A-Za-z]:)?[/\\](?:[^/\\\n:,]+[/\\])+")
# What may follow a path: a revision ("model@step100"), a side of a comparison ("model (a)") or a row ("text.csv:12").
_AFTER_PATH = re.compile(r"@| \(|:\d")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# A label such as "tuned w/ LoRA". It does not start as a path does, and holds "<", ">" or "/ ", which paths seldom do.
_LABEL = re.compile(r"(?![/\\~.]|[A-Za-z]:).*([<>]|/ )")


def base_name(name: str) -> str:
    """Return a path without its folders.

    A label, or a Hugging Face name such as "EleutherAI/pythia-70m", is returned unchanged unless it exists on disk.
    """
    location = _AFTER_PATH.split(name, maxsplit=1)[0]
    if (_HUB_NAME.fullmatch(location) or _LABEL.match(location)) and not os.path.exists(location):
        return name
    last_component = PureWindowsPath(name).name  # A Windows path splits at both kinds of slash.
    return last_component if last_component else name


def with_base_names(result: T) -> T:
    """Return a copy of a result in which each path is replaced by its base name.

    Different paths with one base name are numbered: "a/final" and "b/final" become "final" and "final (2)".
    """
    paths_by_base_name: dict[str, list[str]] = defaultdict(list)

    def numbered_base_name(path: str) -> str:
        name = base_name(path)
        real_path = os.path.realpath(os.path.expanduser(path))
        if real_path not in paths_by_base_name[name]:
            paths_by_base_name[name].append(real_path)
        number = paths_by_base_name[name].index(real_path) + 1
        return name if number == 1 else f"{name} ({number})"

    def shorten(value: Any, key: object = None) -> Any:
        """Copy a value recursively. `key` is the field or dict key that holds it, and tells if a string is a path."""
        if isinstance(value, str):
            if key == "command":
                return command_with_base_names(value)
            if key == "notes":  # A note may quote an error that names the model.
                return _ABSOLUTE_FOLDERS.sub("", value)
            return numbered_base_name(value) if key in _KEYS_WITH_PATHS else value
        if type(value) is dict:
            return {name: shorten(item, name) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(shorten(item, key) for item in value)
        if is_dataclass(value) and not isinstance(value, type):
            shortened = {field.name: shorten(getattr(value, field.name), field.name) for field in fields(value)}
            return replace(value, **shortened)
        return value

    return shorten(result)


def command_with_base_names(command: str) -> str:
    """Return a `circuits ...` command line with each path replaced by its base name.

    A result that was made from Python has a line of Python instead. That holds no path, and is returned unchanged.
    """
    if not command.startswith("circuits "):
        return command
    words = shlex.split(command)
    shortened = words[:1]
    for previous, word in pairwise(words):
        shortened.append(word if previous in _OPTIONS_WITHOUT_PATHS else base_name(word))
    return shlex.join(shortened)
