"""A result as pages and figures show it. Those are made to be shared, so they name no folder of this machine."""

import os
import re
import shlex
from collections import defaultdict
from dataclasses import fields, is_dataclass, replace
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import Any, TypeVar

T = TypeVar("T")
_KEYS_WITH_PATHS = ("model", "adapters", "names", "document", "folder")
_ABSOLUTE_FOLDERS = re.compile(r"(?<!\S)(?:~|[A-Za-z]:)?[/\\](?:[^/\\\n:,]+[/\\])+")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# A name such as "tuned w/ LoRA": it does not open as a path does, and has what a path seldom has.
_LABEL = re.compile(r"(?![/\\~.]|[A-Za-z]:).*([<>]|/ )")


def base_name(name: str) -> str:
    """A path without its folders. A label stays whole, and so does a hub name such as "EleutherAI/pythia-70m"."""
    location = re.split(r"@| \(|:\d", name, maxsplit=1)[0]  # A revision, a side or a row may follow.
    may_be_no_path = _HUB_NAME.fullmatch(location) or _LABEL.match(location)
    if may_be_no_path and not os.path.exists(location):
        return name
    return PureWindowsPath(name).name or name  # It knows both kinds of slash.


def with_base_names(result: T) -> T:
    """A copy of the result in which each path is its base name. Paths that end alike are numbered."""
    places: dict[str, list[str]] = defaultdict(list)  # What each base name stands for.

    def shorten(path: str) -> str:
        name, place = base_name(path), os.path.realpath(os.path.expanduser(path))
        if place not in places[name]:
            places[name].append(place)
        number = places[name].index(place) + 1
        return name if number == 1 else f"{name} ({number})"

    def copied(value: Any, key: object = None) -> Any:
        if isinstance(value, str):
            if key == "command":
                return command_with_base_names(value)
            if key == "notes":  # One may quote an error that names the model.
                return _ABSOLUTE_FOLDERS.sub("", value)
            return shorten(value) if key in _KEYS_WITH_PATHS else value
        if type(value) is dict:
            return {name: copied(item, name) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(copied(item, key) for item in value)
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{f.name: copied(getattr(value, f.name), f.name) for f in fields(value)})
        return value

    return copied(result)


def command_with_base_names(command: str) -> str:
    """A command line in which each path is its base name. A line of Python holds no path, and stays as it is."""
    if not command.startswith("circuits "):
        return command
    words = shlex.split(command)
    shown = words[:1]
    for before, word in pairwise(words):
        shown.append(word if before in ("--column", "--revision") else base_name(word))
    return shlex.join(shown)
