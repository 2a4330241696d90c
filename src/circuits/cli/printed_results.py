"""Results as they read in a terminal."""

from __future__ import annotations

from itertools import chain, groupby
from typing import TYPE_CHECKING

from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from circuits.cli.terminal_tables import View, cell, span, table
from circuits.cost.cost_table import Cost, show_bytes
from circuits.probe.induction.questions import QUESTIONS
from circuits.studies.survey.survey_table import Survey, label

if TYPE_CHECKING:
    from circuits.handbuilt.toy_run import ToyRun
    from circuits.limits.curves import Curves
    from circuits.probe.attention.head_scores import HeadScores
    from circuits.probe.discovery.circuit import Circuit
    from circuits.probe.induction.reach import Reach
    from circuits.probe.induction.verdict import Verdict
    from circuits.probe.patching.effects import Effect, Sweep
    from circuits.reporting.report import Report
    from circuits.studies.planted_selftest import SelfTest
    from circuits.training.loop import TrainingRun

_MOST_EDGES = 15
_STYLES = {"pass": "green", "confirmed": "green", "fail": "red", "unconfirmed": "yellow"}


def _status(status: str) -> Text:
    return Text(status.replace("_", " "), style=f"bold {_STYLES.get(status, 'dim')}")


def verdict(result: Verdict) -> View:
    about = result.provenance
    yield f"Does {about['model']} have an induction circuit, [A][B] ... [A] -> [B]?"
    tested = f"Heads are chosen on one set of sequences and tested on {about['sequences']} others. "
    yield Text(f"{tested * bool(result.induction_heads)}Brackets are 95% intervals.\n", "dim")
    for number, check in enumerate(result.checks, 1):
        yield Text.assemble(
            (f"{number}. {check.name.capitalize()}. ", "bold"), f"{QUESTIONS[check.name]}  ", _status(check.status)
        )
        more = [f"To pass: {check.rule}."] if check.status == "fail" and check.rule else []
        more += [
            "Not met: {}: {}, which must be above {}.".format(bar.what, *bar._shown())
            for bar in check.bars
            if not bar.holds
        ]
        if check.name == "composition" and result.weight_evidence:
            more.append(result.weight_evidence["summary"])
        yield Padding(Text(" ".join([check.summary, *more])), (0, 0, 1, 3), expand=False)
    yield Text.assemble(_status(result.verdict), f": {result.summary}")
    lists, candidate = Table.grid(padding=(0, 2)), "candidate " * (result.verdict != "confirmed")
    for kind in ("induction", "previous_token", "positional", "duplicate_token", "suppressor"):
        if heads := getattr(result, f"{kind}_heads"):
            noun = "heads" if kind in ("induction", "suppressor") else "feeders"
            lists.add_row(f"{candidate}{kind.replace('_', '-')} {noun}", " ".join(heads))
    if result.relays:
        lists.add_row(f"{candidate}relays", " ".join(result.relays))
    if result.route:
        lists.add_row("route", result.route)
    if lists.rows:
        yield Padding(lists, (0, 0, 0, 3), expand=False)
    yield from result.notes


def report(result: Report) -> View:
    yield from verdict(result.circuit)
    if result.in_context or result._text_note:
        yield f"\n{result.in_context or result._text_note}"
    if result.text:
        yield f"\n{result.text}"


def circuit(result: Circuit) -> View:
    yield repr(result)
    if not result.edges:
        return
    yield "\nThe strongest edges, and the faithfulness that is lost when each is cut:"
    yield table(("sender", "receiver", "into", "score"), (row.values() for row in result._rows()[:_MOST_EDGES]), left=3)
    yield f"{len(result.nodes)} nodes: {' '.join(result.nodes)}"
    if result.backups:
        new = [node for node in result._among(result.backups) if node not in result.nodes]
        yield (
            f"{len(result.backups)} backup edges take over when a part is knocked out"
            + f", with {' '.join(new)}" * bool(new)
            + "."
        )
    yield Text("Brackets are 95% intervals. -o writes a page with the graph, and --csv all edges.", "dim")


def heads(result: HeadScores) -> View:
    rows = {row["head"]: row for row in result._rows()}
    yield repr(result)
    shown = [
        (
            head,
            label.replace("_", " "),
            row[label],
            span(row[f"{label}_low"], row[f"{label}_high"]),
            row[f"{label}_null"],
            row["copying"],
        )
        for label in ("induction", "previous_token", "duplicate_token")
        for head in result.heads(label)[:10]
        for row in [rows[head]]
    ]
    if shown:
        yield table(("head", "label", "score", "95% interval", "null", "copying"), shown, left=2)
        yield Text(
            "A score is a share of attention; its null is what the same positions get without the pattern. "
            "Copying is the logits added to the attended token.",
            "dim",
        )
    if beyond := sum(row["out_of_reach"] for row in rows.values()):
        yield f"{beyond} heads are out of reach: their window ends before the earlier copy."
    yield Text("Attention is not function: `circuits confirm` tests these heads. --csv writes all of them.", "dim")


def _pairs(result: Sweep | Effect, title: str) -> View:
    count = len(result.clean)
    yield f"{title}, on {count} pairs. The tokens of the first:" if count > 1 else f"{title}, on one pair. Its tokens:"
    for name, tokens in result.tokens[0].items():
        if name.endswith("answers"):
            yield f"  {name:<14}{_some(tokens)}"
        else:
            yield f"  {name:<14}{'|'.join(repr(token)[1:-1] for token in tokens)}"
    answers = (
        own if name.endswith("s") else ["".join(own)] for pair in result.tokens for name, own in list(pair.items())[2:]
    )
    yield f"  all answers   {_some(list(dict.fromkeys(chain.from_iterable(answers))))}\n"


def _some(texts: list[str]) -> str:
    return ", ".join(map(repr, texts[:8])) + f" and {len(texts) - 8} more" * (len(texts) > 8)


def effect(result: Effect) -> View:
    yield from _pairs(result, f"In {result.provenance['model']} ({result.direction})")
    yield repr(result)


def sweep(result: Sweep) -> View:
    yield from _pairs(result, result._title())
    yield f"Mean {result._header()}. The largest effects:"
    estimated = result.estimates is not None
    rows = [
        [
            name,
            f"{row['effect']:+z.3f}",
            span(row["low"], row["high"], "+z.3f"),
            cell(row["recovered"], "+z.0%"),
        ]
        + ([f"{row['estimate']:+.3f}"] if estimated else [])
        for name, row in result._largest(20)
    ]
    axis = "layer, position" if result.axis == "position" else "sender" if result.others else result.axis
    yield table((axis, "effect", "95% interval", "share of the gap", *["estimate"] * estimated), rows)
    yield from result.notes


def toy(result: ToyRun) -> View:
    yield f"Accuracy by position, over {result.provenance['sequences']} random sequences that repeat:"
    runs = groupby(result._rows(), lambda row: (row["predictable"], round(row["accuracy"] * 100)))
    rows = []
    for (predictable, percent), run in runs:
        first, *rest = (row["position"] for row in run)
        span = f"{first} to {rest[-1]}" if rest else first
        rows.append((span, "the repeat" if predictable else "first pass", f"{'#' * (percent // 4):<25}", f"{percent}%"))
    yield table(("position", "part", "", "accuracy"), rows, left=3)
    yield repr(result)


def selftest(result: SelfTest) -> View:
    def told(label: str, role: str | None) -> str:
        return label.replace("_token", "") + (" (suppressor)" if role == "suppressor" else " (circuit)" if role else "")

    rows = []
    for plain, disguised in zip(result.models[::2], result.models[1::2], strict=True):
        truth, found = (
            " ".join(filter(None, (plain[key]["verdict"], plain[key]["route"]))) for key in ("truth", "found")
        )
        marks = [Text("yes", "green") if model["correct"] else Text("NO", "bold red") for model in (plain, disguised)]
        rows.append([Text(plain["model"], "bold"), Text(truth, "bold"), Text(found, "bold"), *marks, "", ""])
        for head in plain["heads"]:
            if head["true_label"] != "broad" or head["label"] != "broad":
                detector = "/".join(
                    f"{head[f'detector_{kind}']:.2f}"[-3:] if head[f"detector_{kind}"] < 0.995 else "1.0"
                    for kind in ("induction", "previous_token", "duplicate_token")
                )
                cells = told(head["true_label"], head["true_role"]), told(head["label"], head["role"])
                rows.append([f"  {head['head']}", *cells, "", "", head["fixed_period"], detector])
    yield table(
        ("model", "planted", "found", "right", "and dis-\nguised", "fixed\nperiod", "detector\nind/prev/dup"),
        rows,
        left=3,
    )
    yield Text(
        "'Fixed period' is the usual induction score, and 'detector' TransformerLens's, on one segment repeated once. "
        "Neither tells a circuit's head from a decoy. Heads that attend evenly are not listed.",
        "dim",
    )
    yield repr(result)
    for row in result.random:
        if faults := [f"{method} {row[method]}" for method in ("verdict", "discover") if row[method] != "right"]:
            yield f"  {row['model']}, {' and '.join(faults)}: {row['description']}"


def training(result: TrainingRun) -> View:
    rows = result._rows()
    shown = rows[: -1 : max(1, len(rows) // 13)] + rows[-1:]
    yield table((name.replace("_", " ") for name in rows[0]), (row.values() for row in shown), left=0)
    yield repr(result)
    yield f"Test it with: circuits confirm {result.folder}"


def survey(result: Survey) -> View:
    rows = [
        (
            label(row),
            _status(row["verdict"]) if row["verdict"] else Text("error", "bold red"),
            row["route"],
            row["accuracy"],
            row["induction"],
            row["previous_token"],
        )
        for row in result._rows()
    ]
    yield table(("model", "verdict", "route", "accuracy", "best\ninduction", "best previous\ntoken"), rows, left=3)
    yield from (f"{label(row)}: {row['error']}" for row in result.models if "error" in row)
    for row in result.models:
        if "error" not in row and row["circuit"]["provenance"].get("search_missing"):
            yield f"{label(row)}: {row['circuit']['notes'][-1]}"


def reach(result: Reach) -> View:
    strongest = result._strongest(5)
    yield f"Accuracy on the repeat in {result.provenance['model']}, and the induction scores of its strongest heads:"
    rows = [
        (
            f"{r['length']:,}",
            f"{r['distance']:,}",
            r["sequences"],
            r["accuracy"],
            *(r["heads"][head] for head in strongest),
        )
        for r in result.lengths
    ]
    yield table(("length", "distance", "sequences", "accuracy", *strongest), rows, left=0)
    yield from result.provenance["slow_paths"]


def cost(result: Cost, timing: Curves | None) -> View:
    memory = {
        "kv_cache_bytes": "KV cache",
        "score_bytes_per_layer": "scores\na layer",
        "tiled_bytes_per_layer": "if tiled\na layer",
    }
    if result.lengths[0]["activation_bytes_per_layer"]:
        memory["activation_bytes_per_layer"] = "training\na layer"
    rows = [
        (
            f"{'> ' * (r['length'] == result.context)}{r['length']:,}",
            "unknown" if r["forward_flops"] is None else f"{r['forward_flops']:.2e}",
            cell(r["core_share"], ".1%"),
            *(show_bytes(r[key]) for key in memory),
        )
        for r in result.lengths
    ]
    yield table(("tokens", "forward\nFLOPs", "core's\nshare", *memory.values()), rows, left=0)
    yield f"{result!r}\n"
    yield from (Text(line, "dim") for line in result.conventions)
    if timing:
        yield "\nOne causal layer of 4 heads of width 64 on this CPU, and its growth with each doubling:"
        timed = [[f"{length:,}"] for length in timing.x]
        for name, seconds in timing.measured.items():
            for i, row in enumerate(timed):
                growth = [f"x{curve[i] / curve[i - 1]:.1f}" if i else "" for curve in (seconds, timing.predicted[name])]
                row += [f"{seconds[i] * 1000:.1f} ms", *growth]
        yield table(
            ("tokens", *(c for name in timing.measured for c in (name, "measured", "predicted"))), timed, left=0
        )
