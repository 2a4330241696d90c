"""The commands that ask what induction heads do on text, and what they match."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Argument, Option

import circuits
from circuits.cli import session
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
)
from circuits.cli.terminal_tables import View, cell, ranged, table
from circuits.probe.tasks.files import texts, word_pairs

if TYPE_CHECKING:
    from circuits.probe.induction.profiles import Profiles
    from circuits.probe.induction.text_result import TextStudy

Heads = Annotated[
    list[str] | None,
    Option("--heads", "--head", help="Such as L5H1,L5H5.", metavar="HEADS", show_default="the verdict's"),
]


def text(
    model: Model,
    files: Annotated[
        list[Path], Argument(help="Plain text, folders, or tables with a text column.", metavar="FILE...")
    ],
    heads: Heads = None,
    method: Annotated[str, Option(help="What an ablated head gives: mean or zero.")] = "mean",
    context: Annotated[int | None, Option(min=2, help="Tokens in a window.", show_default="at most 1024")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="Read no more than this.", show_default="all")] = None,
    column: Column = None,
    draws: Annotated[int, Option(min=0, max=100, help="Random sets of heads to compare with.")] = 3,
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
    out = session.Outputs(overwrite, csv, plot)
    with session.working(out, inputs=tuple(files)):
        texts.check_files(files, column)
        loaded = session.load(model, revision, device, device_map, dtype)
        result = circuits.study_text(
            loaded, files, _listed(heads), method, context, max_tokens, column=column, draws=draws, seed=seed
        )
    session.finish(result, as_json, _study, out, ("kinds", "passage", "distance", "match", "position"))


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
    out = session.Outputs(overwrite, csv, plot)
    with session.working(out, inputs=(pairs,)):
        words = None if pairs is None else word_pairs.read(pairs)
        loaded = session.load(model, revision, device, device_map, dtype)
        result = circuits.profile_heads(loaded, _listed(heads), pairs=words, seed=seed, n_sequences=sequences)
    session.finish(result, as_json, _profiles, out, ("match", "loose", "prefers"))


def _listed(heads: list[str] | None) -> list[str] | None:
    return re.findall(r"[^,\s]+", " ".join(heads)) if heads else None


def _quoted(before: str, token: str) -> Text:
    """Control characters are shown as their escapes."""
    before, token = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in own) for own in (before, token))
    return Text.assemble(before[-30:], (f"[{token[:20]}]", "bold"))


def _span(row: dict[str, int]) -> str:
    return f"{row['first']}" + f" to {row['last']}" * (row["last"] > row["first"])


def _study(result: TextStudy) -> View:
    about = result.provenance
    yield result.summary
    windows = f"{about['windows']:,} window{'s' * (about['windows'] > 1)} of up to {about['context']:,}"
    ablated = f" Set to {about['method']}: {' '.join(result.heads)}" * bool(result.heads)
    yield Text(f"{about['text_tokens']:,} tokens, in {windows}.{ablated}", "dim")
    rows = (
        (
            row["kind"],
            f"{row['share']:.0%}",
            row["loss"],
            ranged(row, "effect", "+z.2f"),
            ranged(row, "random_effect", "+z.2f"),
        )
        for row in result.kinds
    )
    yield table(("tokens", "share", "loss", "effect", "of random heads"), rows)
    if result.heads and result.kinds[0]["tokens"]:
        yield "The effect on repeats:"
        for name, unit in (("distance", "tokens back"), ("match", "tokens that match"), ("position", "position")):
            own = [row for row in getattr(result, f"by_{name}") if row["kind"] == "repeat"]
            cells = (
                (_span(row), row["tokens"], ranged(row, "effect", "+z.2f"), cell(row["random_effect"], "+z.2f"))
                for row in own
            )
            yield table((unit, "tokens", "effect", "random"), cells)
    for direction in ("helps", "hurts"):
        shown = [
            (
                f"{one['effect']:+.2f}",
                _quoted(one["before"], one["token"]),
                None if one["source"] is None else _quoted(one["source_before"], one["source_token"]),
            )
            for one in result.passages
            if one["direction"] == direction
        ]
        if shown:
            yield table(("effect", f"where they {direction[:-1]} most", "what they looked at"), shown, left=3)
    yield from result.notes
    yield Text(
        "An effect is the rise in loss without the heads, in nats. A repeat continues a pair that came earlier in its "
        "window; before a misleading token, the same token had another follower. "
        "Brackets are 95% intervals over windows.",
        "dim",
    )


def _profiles(result: Profiles) -> View:
    yield f"What the induction heads of {result.provenance['model']} match:"
    columns = {"head": "head", "induction": "on a full\nrepeat", "match_length": "match\nlength"}
    columns |= {"loose": "other\ncase", "loose_space": "no\nspace"}
    columns |= {"loose_pairs": "your\npairs"} if result.provenance["word_pairs"]["pairs"] else {}
    columns |= {name: name for name in ("first", "frequent", "nearest", "prefers")}
    if result.heads:
        yield table(columns.values(), ([row[name] for name in columns] for row in result.heads))
    yield from result.notes
    yield Text(
        "The match length is the fewest repeated tokens that get half of a head's attention on a full repeat, and "
        "that it does not drop for a longer match. The next "
        "columns are the share that it keeps when the second copy is changed, and its attention to each of followers "
        "that disagree. --csv has the intervals and the curves.",
        "dim",
    )
