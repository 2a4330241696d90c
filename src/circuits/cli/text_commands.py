"""`circuits text` and `circuits profile`, and how their results are printed.

`text` ablates the induction heads on the user's own text, and measures the rise in each token's loss. `profile`
measures how long and how exact a match each induction head needs.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.table import Table
from rich.text import Text
from typer import Argument, Option

import circuits
from circuits.cli.command_io import OutputFiles, load_model, print_and_write, running
from circuits.cli.options import (
    Column,
    Csv,
    Device,
    DeviceMap,
    Dtype,
    Json,
    Model,
    Overwrite,
    Plot,
    Revision,
    Seed,
    Sequences,
    split_names,
)
from circuits.cli.terminal_tables import Blocks, format_cell, format_with_interval, make_table
from circuits.plots.label_text import last_characters
from circuits.probe.tasks.files import texts, word_pairs
from circuits.reporting.shell_command import command_line

if TYPE_CHECKING:
    from circuits.probe.induction.profiles import Profiles
    from circuits.probe.induction.text_result import TextStudy

_EFFECT_FORMAT = "+z.2f"  # Nats, always with a sign.
_MAX_CONTEXT_CHARACTERS = 30  # Of the text before a quoted token, so that two quotes fit in a row.
_MAX_TOKEN_CHARACTERS = 20  # Of the quoted token itself.

Heads = Annotated[
    list[str] | None,
    Option("--heads", help="Such as L5H1,L5H5.", metavar="HEADS", show_default="the verdict's"),
]


def text(
    model: Model,
    files: Annotated[
        list[Path], Argument(help="Plain text, token ids, folders, or tables of either.", metavar="FILE...")
    ],
    heads: Heads = None,
    method: Annotated[str, Option(help="What an ablated head gives: mean or zero.")] = "mean",
    context: Annotated[int | None, Option(min=2, help="Tokens in a window.", show_default="at most 1024")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="Read no more than this.", show_default="all")] = None,
    column: Column = None,
    draws: Annotated[int, Option(min=0, max=100, help="Random sets of heads to compare with.")] = 3,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Write the findings and passages to this HTML file.", metavar="FILE"),
    ] = None,
    csv: Annotated[Path | None, Option(help="Also write every token's values to this file.", metavar="FILE")] = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Measure where the induction heads help on your own text, and where they mislead."""
    output_files = OutputFiles(overwrite, csv, plot, page=output)
    with running(output_files, inputs=files):
        texts.check_files(files, column)  # An unreadable file is refused before the model loads.
        bridge = load_model(model, revision, device, device_map, dtype)
        head_names = split_names(heads) if heads else None
        study = circuits.study_text(
            bridge, files, head_names, method, context, max_tokens, column=column, draws=draws, seed=seed
        )

    def save_page(path: Path, overwrite: bool) -> None:
        """Write the study's page, which shows the command that repeats it."""
        from circuits.reporting import text_page  # It imports Plotly, which `--help` must not wait for.

        options = {
            "heads": ",".join(head_names) if head_names else None,
            "method": method,
            "context": context,
            "max-tokens": max_tokens,
            "column": column,
            "draws": draws,
            "revision": revision,
            "dtype": dtype,
            "device-map": device_map,
            "seed": seed,
        }
        command = command_line(["text", model, *map(str, files)], options, "text.html")
        text_page.save(path, study, command, overwrite, files=files)

    print_and_write(study, format_text_study, output_files, as_json=as_json, save_page=save_page)


def profile(
    model: Model,
    heads: Heads = None,
    pairs: Annotated[
        Path | None, Option(help="Your own word pairs, such as translations: two words a row.", metavar="FILE")
    ] = None,
    sequences: Sequences = 32,
    csv: Csv = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Say what each induction head matches: how many tokens, how loosely, and which occurrence."""
    files = OutputFiles(overwrite, csv, plot)
    with running(files, inputs=(pairs,)):
        words = None if pairs is None else word_pairs.read(pairs)
        bridge = load_model(model, revision, device, device_map, dtype)
        head_names = split_names(heads) if heads else None
        profiles = circuits.profile_heads(bridge, head_names, pairs=words, seed=seed, n_sequences=sequences)
    print_and_write(profiles, _format_profiles, files, as_json=as_json, figure_kinds=("match", "loose", "prefers"))


def format_text_study(study: TextStudy) -> Blocks:
    """Yield the heads' effect on each kind of token, then on repeats in detail, and then the most affected tokens."""
    yield study.summary
    yield Text(_describe_settings(study), "dim")
    yield _table_of_token_kinds(study)

    repeats = study.kinds[0]  # The rows are for the kinds "repeat", "misleading" and "new", in that order.
    if study.heads and repeats["tokens"]:
        yield "The effect on repeats:"
        yield _table_of_repeats("tokens back", study.by_distance)
        yield _table_of_repeats("tokens that match", study.by_match)
        yield _table_of_repeats("position", study.by_position)

    for direction, header in (("helps", "where they help most"), ("hurts", "where they hurt most")):
        rows = [_passage_row(passage) for passage in study.passages if passage["direction"] == direction]
        if rows:
            yield make_table(("effect", header, "what they looked at"), rows, left_aligned=3)

    yield from study.notes
    yield Text(
        "An effect is the rise in loss without the heads, in nats. A repeat continues a pair that came earlier in its "
        "window; before a misleading token, the same token had another follower. "
        "Brackets are 95% intervals over windows.",
        "dim",
    )


def _describe_settings(study: TextStudy) -> str:
    """Say how the text was cut into context windows, and which heads were ablated."""
    provenance = study.provenance
    windows = "windows" if provenance["windows"] > 1 else "window"
    description = (
        f"{provenance['text_tokens']:,} tokens, in {provenance['windows']:,} {windows} "
        f"of up to {provenance['context']:,}."
    )
    if study.heads:
        description += f" Set to {provenance['method']}: {' '.join(study.heads)}"
    return description


def _table_of_token_kinds(study: TextStudy) -> Table:
    """Return the loss and the effect for each kind of token.

    In `A B ... A ?`, the token at `?` is a "repeat" if it is B, and "misleading" if it is not. It is "new" if A has not
    come before.
    """
    rows = [
        (
            row["kind"],
            f"{row['share']:.0%}",
            row["loss"],
            format_with_interval(row, "effect", _EFFECT_FORMAT),
            format_with_interval(row, "random_effect", _EFFECT_FORMAT),
        )
        for row in study.kinds
    ]
    return make_table(("tokens", "share", "loss", "effect", "of random heads"), rows)


def _table_of_repeats(binned_by: str, bins: Iterable[dict[str, Any]]) -> Table:
    """Return the effect on repeated tokens, in bins of a quantity such as their distance from the first occurrence."""
    rows = []
    for row in bins:
        if row["kind"] != "repeat":
            continue
        bin_range = f"{row['first']} to {row['last']}" if row["last"] > row["first"] else str(row["first"])
        effect = format_with_interval(row, "effect", _EFFECT_FORMAT)
        rows.append((bin_range, row["tokens"], effect, format_cell(row["random_effect"], _EFFECT_FORMAT)))
    return make_table((binned_by, "tokens", "effect", "random"), rows)


def _passage_row(passage: dict[str, Any]) -> tuple[str, Text, Text | None]:
    """Return the effect on one token, that token in its context, and the token that the heads attended to most."""
    attended = None
    if passage["source"] is not None:
        attended = _quote_token(passage["source_before"], passage["source_token"])
    return f"{passage['effect']:+.2f}", _quote_token(passage["before"], passage["token"]), attended


def _quote_token(before: str, token: str) -> Text:
    """Return a token in bold brackets, after the end of the text before it."""
    before = last_characters(_escape_control_characters(before), _MAX_CONTEXT_CHARACTERS)
    token = _escape_control_characters(token)[:_MAX_TOKEN_CHARACTERS]
    return Text.assemble(before, (f"[{token}]", "bold"))


def _escape_control_characters(string: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in string)


def _format_profiles(profiles: Profiles) -> Blocks:
    """Yield a table with a row for each head, and an explanation of its columns.

    A follower is the token after an earlier occurrence of the current one. Where occurrences have different followers,
    a head `prefers` the first, the most frequent or the nearest.
    """
    yield f"What the induction heads of {profiles.provenance['model']} match:"
    headers = {
        "head": "head",
        "induction": "on a full\nrepeat",
        "match_length": "match\nlength",
        "loose": "other\ncase",
        "loose_space": "no\nspace",
    }
    if profiles.provenance["word_pairs"]["pairs"]:
        headers["loose_pairs"] = "your\npairs"
    headers |= {name: name for name in ("first", "frequent", "nearest", "prefers")}
    if profiles.heads:
        rows = [[head[column] for column in headers] for head in profiles.heads]
        yield make_table(headers.values(), rows)
    yield from profiles.notes
    yield Text(
        "The match length is the fewest repeated tokens that get half of a head's attention on a full repeat, and "
        "that it does not drop for a longer match. The next "
        "columns are the share that it keeps when the second copy is changed, and its attention to each of followers "
        "that disagree. --csv has the intervals and the curves.",
        "dim",
    )
