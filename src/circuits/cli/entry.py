"""The commands as one program, and its exit status."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

import typer

from circuits.cli import (
    compare_command,
    discover_command,
    induction_commands,
    long_context_commands,
    patching_commands,
    small_model_commands,
    text_commands,
)
from circuits.errors import CircuitsError

app = typer.Typer(
    help="From a language model's name to a causally tested induction circuit. "
    "Start with: circuits report gpt2 -o gpt2.html",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(
        induction_commands.report,
        induction_commands.confirm,
        discover_command.discover,
        text_commands.text,
        text_commands.profile,
        induction_commands.heads,
    ),
    compare_command.compare,
    *(patching_commands.patch, patching_commands.ablate, patching_commands.path),
    *(small_model_commands.toy, small_model_commands.selftest, small_model_commands.train, small_model_commands.survey),
    *(long_context_commands.cost, long_context_commands.reach),
):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> int:
    """0 when the analysis ran, whatever it found; 2 with one line for bad input; 130 after Ctrl-C."""
    if arguments is None:  # The process is ours.
        # Importing torch and transformers makes millions of objects, and sweeping them over and over takes seconds.
        gc.set_threshold(200_000, 50, 50)
        atexit.register(gc.freeze)  # Spares the interpreter the same sweep on its way out.
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed before the program started.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):  # What cannot be shown gets its escape.
            stream.reconfigure(errors="backslashreplace")
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        status = app(arguments, prog_name="circuits", standalone_mode=False) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # Whoever read the output has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (CircuitsError, OSError, typer.TyperException) as error:
        message = error.format_message() if isinstance(error, typer.TyperException) else str(error)
        print("error:", " ".join(message.splitlines()), file=sys.stderr)
        return 2
