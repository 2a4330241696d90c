"""`circuits cost` and `circuits reach`, and how their results are printed.

`cost` counts what a long context takes in FLOPs and memory. `reach` measures how far back induction still works.
"""

from __future__ import annotations

import re
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from rich.table import Table
from rich.text import Text
from typer import Argument, Option

import circuits
from circuits.cli.command_io import OutputFiles, load_model, path_if_file, print_and_write, running
from circuits.cli.options import Csv, Device, DeviceMap, Dtype, Json, Model, Overwrite, Plot, Revision, Seed
from circuits.cli.terminal_tables import Blocks, format_cell, make_table
from circuits.cost.cost_table import Cost, format_bytes, parse_length
from circuits.errors import CircuitsError, require, warn

if TYPE_CHECKING:
    from circuits.limits.curves import Curves
    from circuits.probe.induction.reach import Reach

_MAX_HEADS = 5  # Heads that get a column in the table of `reach`. The JSON has them all.

Lengths = Annotated[str | None, Option(help="Lengths in tokens, such as 512,2k,8k.", metavar="N,N")]


def _size(help: str) -> Any:
    """Return an option for one of a model's sizes. `--help` shows these in a panel of their own."""
    return Option(help=help, rich_help_panel="Explicit sizes, in place of a model")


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
    size_options = {
        "layers": layers,
        "width": width,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "mlp_width": mlp_width,
        "window": window,
    }
    sizes: dict[str, Any] = {name: size for name, size in size_options.items() if size is not None}
    if gated:
        sizes["gated"] = True
    if model is None:
        require({"layers", "width", "heads"} <= set(sizes), "give a model, or --layers, --width and --heads")
    else:
        require(not sizes, "give a model or explicit sizes, not both")

    files = OutputFiles(overwrite, csv, plot)
    with running(files, inputs=(path_if_file(model),)):
        architecture = circuits.cost.from_sizes(**sizes) if model is None else model
        estimate = circuits.cost.estimate(
            architecture, context, lengths=_parse_lengths(lengths), causal=causal, dtype=dtype, revision=revision
        )
        timing = _try_timing_attention() if measure else None
    extra_json = {"measured": timing.to_dict()} if timing else {}
    print_and_write(estimate, partial(_format_cost, timing=timing), files, as_json=as_json, extra_json=extra_json)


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
    token_counts = _parse_lengths(lengths)
    files = OutputFiles(overwrite, csv, plot)
    with running(files):
        bridge = load_model(model, revision, device, device_map, dtype)
        result = circuits.reach(bridge, token_counts, n_sequences=sequences, seed=seed)
    print_and_write(result, _format_reach, files, as_json=as_json)


def _parse_lengths(text: str | None) -> list[int] | None:
    """Turn "512,2k" into [512, 2048], and refuse commas that seem to separate thousands."""
    if text is None:
        return None
    words = [word.strip() for word in text.split(",") if word.strip()]
    advice = f"commas separate lengths: write 8192 or 8k, not {text!r}"
    require(not any(word.startswith("0") for word in words), advice)  # As in "1,024".
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text.strip()):
        # "128,256" is two lengths, but "8,192" is taken for one, because 8192 is a power of two.
        is_power_of_two = int("".join(words)).bit_count() == 1
        require(not is_power_of_two, advice)
    return [parse_length(word) for word in words]


def _try_timing_attention() -> Curves | None:
    """Time attention on this CPU. If that is refused, warn and return None, so that the counts are still printed."""
    try:
        return circuits.limits.time_attention()
    except CircuitsError as error:
        warn(f"nothing was timed: {error}")
        return None


def _format_cost(estimate: Cost, timing: Curves | None) -> Blocks:
    """Yield a table of FLOPs and memory by context length, and the measured times if there are any.

    The "core" of attention is the part that is quadratic in the length: the scores, and the sum that they weight.
    "If tiled" is what a kernel such as FlashAttention keeps in place of the scores. "Training" is the activations that
    are kept for the backward pass, and is left out if they are not known.
    """
    memory_headers = {
        "kv_cache_bytes": "KV cache",
        "score_bytes_per_layer": "scores\na layer",
        "tiled_bytes_per_layer": "if tiled\na layer",
    }
    if estimate.lengths[0]["activation_bytes_per_layer"]:
        memory_headers["activation_bytes_per_layer"] = "training\na layer"

    rows = []
    for row in estimate.lengths:
        marker = "> " if row["length"] == estimate.context else ""
        flops = "unknown" if row["forward_flops"] is None else f"{row['forward_flops']:.2e}"
        memory = [format_bytes(row[key]) for key in memory_headers]
        rows.append((f"{marker}{row['length']:,}", flops, format_cell(row["core_share"], ".1%"), *memory))
    yield make_table(("tokens", "forward\nFLOPs", "core's\nshare", *memory_headers.values()), rows, left_aligned=0)
    yield f"{estimate!r}\n"
    for convention in estimate.conventions:
        yield Text(convention, "dim")
    if timing:
        yield "\nOne causal layer of 4 heads of width 64 on this CPU, and its growth with each doubling:"
        yield _table_of_times(timing)


def _table_of_times(timing: Curves) -> Table:
    """Return each attention kernel's time by length, and its measured and predicted growth from the row above."""
    headers = ["tokens"]
    rows = [[f"{length:,}"] for length in timing.x]
    for kernel, seconds in timing.measured.items():
        headers += [kernel, "measured", "predicted"]
        predicted = timing.predicted[kernel]
        for i, row in enumerate(rows):
            row.append(f"{seconds[i] * 1000:.1f} ms")
            if i == 0:
                row += ["", ""]
            else:
                row += [f"x{seconds[i] / seconds[i - 1]:.1f}", f"x{predicted[i] / predicted[i - 1]:.1f}"]
    return make_table(headers, rows, left_aligned=0)


def _format_reach(result: Reach) -> Blocks:
    """Yield a table of the accuracy, and the strongest heads' induction scores, at each length."""
    strongest_heads = result._strongest(_MAX_HEADS)
    yield f"Accuracy on the repeat in {result.provenance['model']}, and the induction scores of its strongest heads:"
    rows = []
    for row in result.lengths:
        scores = [row["heads"][head] for head in strongest_heads]
        rows.append((f"{row['length']:,}", f"{row['distance']:,}", row["sequences"], row["accuracy"], *scores))
    yield make_table(("length", "distance", "sequences", "accuracy", *strongest_heads), rows, left_aligned=0)
    yield from result.provenance["slow_paths"]  # A sentence for each speed-up that could not be used, and why.
