"""A report's figures and words. The templates and scripts are in `page/`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import plotly.graph_objects as go

from circuits.plots import check_plots, theme
from circuits.plots.attention_plots import label_patterns, pattern_trace
from circuits.plots.head_maps import score_name
from circuits.probe.attention.head_kinds import ABSENT, KINDS, scored
from circuits.probe.induction import token_repeats
from circuits.probe.induction.questions import QUESTIONS
from circuits.probe.induction.verdict import Verdict
from circuits.probe.stats import as_columns
from circuits.reporting.embedded_patterns import View
from circuits.reporting.templates import bare, render
from circuits.results import to_json_value

if TYPE_CHECKING:
    from circuits.reporting.report import Report

# In a circuit that is confirmed, and in one that is not.
_ROLES = {
    "induction_heads": ("copies", "candidate copier"),
    "suppressor_heads": ("suppresses", "candidate suppressor"),
    "previous_token_heads": ("feeds keys", "candidate feeder of keys"),
    "positional_heads": ("feeds keys", "candidate feeder of keys"),
    "duplicate_token_heads": ("feeds queries", "candidate feeder of queries"),
    "relays": ("relays", "candidate relay"),
}


def page(report: Report) -> str:
    verdict, scores = report.circuit, report.heads
    roles = {
        head: role[verdict.verdict != "confirmed"] for key, role in _ROLES.items() for head in getattr(verdict, key)
    }
    added = {head: as_columns("right_token", own) for head, own in verdict.checks[-1].measurements.items()}
    rows = to_json_value(
        [{**row, "role": roles.get(row["head"], ""), **added.get(row["head"], {})} for row in scores._rows()]
    )
    drawn = {kind: bare(make()) for kind, make in check_plots.verdict(verdict).items() if kind != "checks"}
    if report.in_context:
        drawn["in_context"] = bare(report.in_context.plot())
    if report.text:
        drawn |= {f"text_{kind}": bare(report.text.plot(kind)) for kind in ("kinds", "distance", "match", "position")}
        drawn["text_passage"] = bare(report.text.plot("passage"), top=93)
    data = {
        "figures": drawn,
        "maps": {kind: bare(scores.plot(kind)) for kind in ("labels", *scored(), "copying")},
        "views": list(map(_view, report._views)),
        "heads": rows,
        "headsPerLayer": scores.shape[1],
        "first": int(np.nan_to_num(scores["induction"], nan=-1).argmax()),
        "confirmed": verdict.verdict == "confirmed",
        "colours": {name: theme.legible(kind.colour, theme.INK) for name, kind in KINDS.items()},
        "meanings": {name: kind.meaning for name, kind in KINDS.items()},
        "ink": theme.INK,
    }
    return render(
        "report.html",
        report=report,
        command=report.command,
        verdict=verdict,
        about=verdict.provenance,
        rows=rows,
        data=data,
        numbers=_numbers(),
        counts=list(_counts(verdict, roles)),
        questions=QUESTIONS,
        kinds=KINDS,
        absent=ABSENT,
        token_kinds=token_repeats.TOKEN_KINDS,
    )


def _numbers() -> dict[str, tuple[str, str]]:
    """Each number of a head's panel: its name, and what it is."""
    shares = {
        name: (score_name(name), f"Attention to {KINDS[name].counts}." if KINDS[name].counts else KINDS[name].meaning)
        for name in scored()
    }
    return shares | {
        "copying": (score_name("copying"), "What it adds to the logit of whichever tokens it attends to."),
        "right_token": ("right-token logit", "What it adds to the right answer's logit, in the fifth check."),
    }


def _counts(verdict: Verdict, roles: dict[str, str]) -> Iterator[dict[str, Any]]:
    """For each label that a role is named after: the heads that have it, and those that have the role."""
    for label in ("induction", "previous_token", "duplicate_token"):
        labelled, acting = set(verdict.scores.heads(label)), getattr(verdict, f"{label}_heads")
        if acting:
            both = len(labelled & set(acting))
            yield {
                "label": label,
                "labelled": len(labelled),
                "role": roles[acting[0]],
                "acting": len(acting),
                "both": both,
            }


def _view(view: View) -> dict[str, Any]:
    """With the figure that the script draws a head's pattern in."""
    trace = pattern_trace(np.zeros((len(view.tokens),) * 2)).update(
        z=None, showscale=True, colorbar=theme.colour_bar("attention")
    )
    frame = theme.styled(label_patterns(go.Figure(trace), view.tokens), "", 480)
    return {"size": len(view.tokens), "cells": view.unpacked(), "figure": bare(frame, top=30)}
