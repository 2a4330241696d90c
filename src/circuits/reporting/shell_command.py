"""Spells out the `circuits ...` command that an HTML page shows, so that its reader can make the page again."""

import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from circuits.errors import as_list
from circuits.token_ranges import format_ranges


def command_line(arguments: Sequence[str], options: dict[str, Any], output: str = "report.html") -> str:
    """Return `circuits ARGUMENTS OPTIONS -o OUTPUT`, quoted for a shell.

    An option that is None is left out. True gives `--name`, False gives `--no-name`, and a list repeats its flag.
    """
    words = ["circuits", *arguments]
    for name, value in options.items():
        if value is None:
            continue
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
            continue
        flag = f"--{name.removeprefix('n_')}"  # The library's `n_sequences` is the command's `--sequences`.
        for item in as_list(value):
            words += [flag, str(item)]
    return shlex.join([*words, "-o", output])


def probe_options(tokens: Iterable[int] | None, context: int | None) -> dict[str, Any]:
    """Return the options `--tokens` and `--context`, each only if it was given."""
    options: dict[str, Any] = {}
    if tokens is not None:
        options["tokens"] = format_ranges(tokens)
    if context is not None:
        options["context"] = int(context)
    return options
