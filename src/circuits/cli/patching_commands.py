"""Commands that intervene on the user's own pairs of prompts."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from typer import Argument, Option

import circuits
from circuits.cli import printed_results, session
from circuits.cli.options import Csv, Device, DeviceMap, Dtype, Json, Model, Overwrite, Plot, Revision
from circuits.cli.task_options import Columns, Metric, Pairs, SkipBad, Verbatim, working

Direction = Annotated[Literal["denoise", "noise"], Option(help="denoise puts clean activations into the corrupt run.")]
Method = Annotated[
    Literal["resample", "zero", "mean", "position_mean"],
    Option(help="What replaces an activation. Means are the other run's."),
]
Positions = Annotated[
    str | None, Option(help="Only here: numbers, such as -1 for the last token, or the file's names.", metavar="P,P")
]
Memory = Annotated[
    int | None,
    Option(
        min=1,
        help="The budget for activations, which sets the batch size.",
        show_default="256 on a CPU, half of what is free on a GPU",
    ),
]
NoSeed = Annotated[int, Option(min=0, help="Taken as by every command; patching draws nothing at random.")]


def _words(texts: list[str]) -> list[str]:
    return [word for text in texts for word in re.split(r"[,\s]+", text) if word]


@contextmanager
def _working(given: dict[str, Any], out: session.Outputs) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    """The model, the task and the options that all of these commands share."""
    options = {name: given[name] for name in ("direction", "metric", "memory_mb")}
    if given["positions"] is not None:
        options["positions"] = [
            int(word) if re.fullmatch(r"-?[0-9]{1,9}", word) else word for word in _words([given["positions"]])
        ]
    with working(given, out) as (model, task):
        yield model, task, options


def patch(
    model: Model,
    pairs: Pairs,
    site: Annotated[
        Literal["z", "q", "k", "v", "resid", "mlp"],
        Option(help="Each head's output (z), queries, keys or values; or the stream or MLP output by position."),
    ] = "z",
    direction: Direction = "denoise",
    method: Method = "resample",
    top: Annotated[
        int | None, Option(min=1, help="Screen all heads with gradients, and measure only this many.")
    ] = None,
    positions: Positions = None,
    metric: Metric = None,
    columns: Columns = None,
    skip_bad: SkipBad = False,
    verbatim: Verbatim = False,
    memory_mb: Memory = None,
    csv: Csv = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    seed: NoSeed = 0,
    as_json: Json = False,
) -> None:
    """Patch every head on your own pairs of prompts."""
    out = session.Outputs(overwrite, csv, plot)
    with _working(locals(), out) as (loaded, task, options):
        result = circuits.patch_heads(loaded, task, top=top, site=site, method=method, **options)
    session.finish(result, as_json, printed_results.sweep, out)


def ablate(
    model: Model,
    pairs: Pairs,
    nodes: Annotated[list[str], Argument(help="Heads (L9H9), MLPs (MLP0) or embed.", metavar="NODE...")],
    direction: Direction = "noise",
    method: Method = "resample",
    positions: Positions = None,
    metric: Metric = None,
    columns: Columns = None,
    skip_bad: SkipBad = False,
    verbatim: Verbatim = False,
    memory_mb: Memory = None,
    csv: Csv = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    seed: NoSeed = 0,
    as_json: Json = False,
) -> None:
    """Ablate some heads or MLPs together, on your own pairs of prompts."""
    out = session.Outputs(overwrite, csv, plot)
    with _working(locals(), out) as (loaded, task, options):
        result = circuits.ablate(loaded, task, _words(nodes), method=method, **options)
    session.finish(result, as_json, printed_results.effect, out)


def path(
    model: Model,
    pairs: Pairs,
    receivers: Annotated[list[str], Option("--to", help="Heads, MLPs or logits.", metavar="NODE,NODE")],
    senders: Annotated[
        list[str] | None,
        Option("--from", help="Heads, MLPs or embed, together.", metavar="NODE,NODE", show_default="each in turn"),
    ] = None,
    into: Annotated[Literal["q", "k", "v"], Option(help="Which input of a receiving head.")] = "k",
    through_mlps: Annotated[bool, Option("--through-mlps", help="Let MLPs carry the path too.")] = False,
    direction: Direction = "noise",
    positions: Positions = None,
    metric: Metric = None,
    columns: Columns = None,
    skip_bad: SkipBad = False,
    verbatim: Verbatim = False,
    memory_mb: Memory = None,
    csv: Csv = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    seed: NoSeed = 0,
    as_json: Json = False,
) -> None:
    """Patch the paths into some heads, MLPs or the logits, on your own pairs of prompts."""
    out = session.Outputs(overwrite, csv, plot)
    with _working(locals(), out) as (loaded, task, options):
        options |= {"receivers": _words(receivers), "into": into, "through_mlps": through_mlps}
        if senders:
            result: Any = circuits.patch_path(loaded, task, _words(senders), **options)
        else:
            result = circuits.patch_senders(loaded, task, **options)
    view: Any = printed_results.effect if senders else printed_results.sweep
    session.finish(result, as_json, view, out)
