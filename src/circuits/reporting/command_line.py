"""The command that makes a page again."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from circuits.errors import as_list


def command_line(words: Sequence[str], options: dict[str, Any], output: str = "report.html") -> str:
    flags = (word for name, value in options.items() if value is not None for word in _flag(name, value))
    return shlex.join(["circuits", *words, *flags, "-o", output])


def _flag(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, bool):
        yield f"--{'' if value else 'no-'}{name}"
    else:
        yield from (word for one in as_list(value) for word in (f"--{name.removeprefix('n_')}", str(one)))
