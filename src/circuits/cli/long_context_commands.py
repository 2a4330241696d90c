"""Commands about long contexts."""

import re
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import circuits
from circuits.cli import printed_results, session
from circuits.cli.options import Csv, Device, DeviceMap, Dtype, Json, Model, Overwrite, Plot, Revision, Seed
from circuits.cost.cost_table import parse_length
from circuits.errors import CircuitsError, CircuitsWarning, require

Lengths = Annotated[str | None, Option(help="Lengths in tokens, such as 512,2k,8k.", metavar="N,N")]


def _size(help: str) -> Any:
    return Option(help=help, rich_help_panel="Explicit sizes, in place of a model")


def _lengths(text: str | None) -> list[int] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.split(",") if part.strip()]
    whole = "".join(parts)
    thousands = re.fullmatch(r"\d{1,3}(,\d{3})+", text.strip()) and int(whole).bit_count() == 1  # Such as 8,192.
    leading_zero = any(part.startswith("0") for part in parts)
    require(not thousands and not leading_zero, f"commas separate lengths: write 8192 or 8k, not {text!r}")
    return [parse_length(part) for part in parts]


def _timing() -> Any:
    """The timed curves, or None if they are refused. They are an extra, and must not cost the table."""
    try:
        return circuits.limits.time_attention()
    except CircuitsError as error:
        warnings.warn(f"nothing was timed: {error}", CircuitsWarning, stacklevel=1)
        return None


def cost(
    model: Annotated[
        str | None,
        Argument(help="A Hugging Face name, a folder, a config.json, 'gpt3' or 'llama3-8b'.", metavar="MODEL"),
    ] = None,
    context: Annotated[
        str | None, Option(help="Tokens, such as 8192 or 128k.", metavar="N", show_default="the model's own")
    ] = None,
    lengths: Lengths = None,
    causal: Annotated[bool, Option("--causal/--dense", help="Count only the keys up to each query.")] = True,
    dtype: Annotated[str, Option(help="fp32, bf16, fp16 or fp8.")] = "bf16",
    measure: Annotated[bool, Option("--measure", help="Also time naive and fused attention on this CPU.")] = False,
    layers: Annotated[int | None, _size("Blocks.")] = None,
    width: Annotated[int | None, _size("Of the residual stream.")] = None,
    heads: Annotated[int | None, _size("Query heads in a layer.")] = None,
    kv_heads: Annotated[int | None, _size("Key-value heads, if fewer.")] = None,
    head_dim: Annotated[int | None, _size("If not the width over the heads.")] = None,
    mlp_width: Annotated[int | None, _size("If not 4 times the width.")] = None,
    gated: Annotated[bool, _size("The MLP has three matrices.")] = False,
    window: Annotated[int | None, _size("A sliding window in every layer.")] = None,
    revision: Revision = None,
    csv: Csv = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Count the FLOPs and memory of attention as the context grows."""
    sizes: dict[str, Any] = {
        "layers": layers,
        "width": width,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
    }
    sizes |= {"mlp_width": mlp_width, "window": window, "gated": gated or None}
    sizes = {name: size for name, size in sizes.items() if size is not None}
    require(model is None or not sizes, "give a model or explicit sizes, not both")
    require(
        model is not None or {"layers", "width", "heads"} <= set(sizes),
        "give a model, or --layers, --width and --heads",
    )
    out = session.Outputs(overwrite, csv, plot)
    with session.working(out, inputs=(Path(model) if model and Path(model).is_file() else None,)):
        source = circuits.cost.from_sizes(**sizes) if model is None else model
        result = circuits.cost.estimate(
            source, context, lengths=_lengths(lengths), causal=causal, dtype=dtype, revision=revision
        )
        timing = _timing() if measure else None
    measured = {"measured": timing.to_dict()} if timing else {}
    session.finish(result, as_json, lambda table: printed_results.cost(table, timing), out, (None,), None, **measured)


def reach(
    model: Model,
    lengths: Lengths = None,
    sequences: Annotated[
        int | None, Option(min=1, help="At each length.", show_default="8, down to 1 when long")
    ] = None,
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
    """Measure induction as the two copies move apart, by default up to the model's whole context."""
    wanted = _lengths(lengths)
    out = session.Outputs(overwrite, csv, plot)
    with session.working(out):
        result = circuits.reach(
            session.load(model, revision, device, device_map, dtype), wanted, n_sequences=sequences, seed=seed
        )
    session.finish(result, as_json, printed_results.reach, out)
