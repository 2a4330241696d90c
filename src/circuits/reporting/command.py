"""The command that makes a report again."""

import shlex
from typing import Any


def command_line(model: str, options: dict[str, Any]) -> str:
    flags = [
        [f"--no-{name}"] if value is False else [f"--{name.removeprefix('n_')}", str(value)]
        for name, value in options.items()
        if value is not None
    ]
    return shlex.join(["circuits", "report", model, *(word for flag in flags for word in flag), "-o", "report.html"])
