"""Renders the HTML page of an induction report: it gathers the figures, tables and words for `page/report.html`.

The page shows a verdict, which is the outcome of five causal checks of a model's induction circuit. It keeps two things
about a head apart: its *label* says where it attends, and its *role* says what the checks show it to do in the circuit.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from circuits.plots import check_plots, theme
from circuits.plots.attention_plots import label_patterns, pattern_trace
from circuits.plots.head_maps import score_name
from circuits.probe.attention.head_kinds import ABSENT, KINDS, scored_kinds
from circuits.probe.induction import token_repeats
from circuits.probe.induction.in_context import InContext
from circuits.probe.induction.questions import QUESTIONS
from circuits.probe.induction.text_result import TextStudy
from circuits.probe.induction.verdict import Verdict
from circuits.probe.stats import as_columns
from circuits.probe.weights.table_result import CircuitTable
from circuits.reporting.embedded_patterns import EmbeddedPatterns
from circuits.reporting.templates import figure_for_page, render
from circuits.results import to_json_value

# For each of the verdict's lists of heads: their role if the circuit is confirmed, and their role if it is not.
# A suppressor attends like an induction head but lowers the right token's logit. A feeder writes to the induction
# heads' keys or queries. A relay is any other head or MLP on the circuit's paths.
_ROLES = {
    "induction_heads": ("copies", "candidate copier"),
    "suppressor_heads": ("suppresses", "candidate suppressor"),
    "previous_token_heads": ("feeds keys", "candidate feeder of keys"),
    "positional_heads": ("feeds keys", "candidate feeder of keys"),
    "duplicate_token_heads": ("feeds queries", "candidate feeder of queries"),
    "relays": ("relays", "candidate relay"),
}
_PASSAGE_TOP_MARGIN = 93  # Pixels, which leave room for the controls above the shaded text.
_PATTERN_TOP_MARGIN = 30  # Pixels, which leave room for the title that the page's script adds.
_PATTERN_HEIGHT = 480  # Pixels. The page's script then fits the height to the screen's width.


def render_report(
    verdict: Verdict,
    *,
    tables: Sequence[CircuitTable],
    patterns: Sequence[EmbeddedPatterns],
    study: TextStudy | None,
    in_context: InContext | None,
    in_context_note: str | None,
    command: str,
) -> str:
    """Return the HTML of a report.

    Args:
        verdict: The causal checks, and every head's scores.
        tables: The QK and OV circuits of the main pair of heads.
        patterns: Every head's attention pattern, on each of a few sequences.
        study: The effect of ablating the induction heads on the user's text, if there was one.
        in_context: The in-context learning score on that text.
        in_context_note: Why a text has no such score.
        command: The command that makes the report again.
    """
    scores = verdict.scores
    roles = _role_of_each_head(verdict)
    head_rows = _head_rows(verdict, roles)
    data_for_scripts = {
        "figures": _figures(verdict, tables, study, in_context),
        # A [layer, head] heatmap of the labels, and one of each score.
        "maps": {kind: figure_for_page(scores.plot(kind)) for kind in ("labels", *scored_kinds(), "copying")},
        "views": [_pattern_data(sequence) for sequence in patterns],
        "heads": head_rows,
        "headsPerLayer": scores.shape[1],
        "first": int(np.nan_to_num(scores["induction"], nan=-1).argmax()),  # The head that is selected at the start.
        "confirmed": verdict.verdict == "confirmed",
        "colours": {label: theme.legible(kind.colour, theme.INK) for label, kind in KINDS.items()},
        "meanings": {label: kind.meaning for label, kind in KINDS.items()},
        "ink": theme.INK,
    }
    return render(
        "report.html",
        verdict=verdict,
        tables=tables,
        patterns=patterns,
        study=study,
        in_context=in_context,
        in_context_note=in_context_note,
        command=command,
        provenance=verdict.provenance,
        data=data_for_scripts,
        head_rows=head_rows,
        score_descriptions=_score_descriptions(),
        counts=_label_and_role_counts(verdict, roles),
        questions=QUESTIONS,
        head_kinds=KINDS,
        no_attention_label=ABSENT,
        token_kinds=token_repeats.TOKEN_KINDS,
    )


def _role_of_each_head(verdict: Verdict) -> dict[str, str]:
    """Return the role of each head or MLP that the verdict names, in the words of the page."""
    roles = {}
    for attribute, (confirmed_role, candidate_role) in _ROLES.items():
        for head in getattr(verdict, attribute):
            roles[head] = confirmed_role if verdict.verdict == "confirmed" else candidate_role
    return roles


def _head_rows(verdict: Verdict, roles: dict[str, str]) -> list[dict[str, Any]]:
    """Return each head's scores, its role, and its effect on the right token's logit if that was measured.

    That effect is the direct one, together with any that goes through the circuit's relays.
    """
    copying_check = verdict.checks[-1]  # Its `measurements` map each head that it tested to that effect.
    logit_effects = {head: as_columns("right_token", effect) for head, effect in copying_check.measurements.items()}
    rows = [
        {**row, "role": roles.get(row["head"], ""), **logit_effects.get(row["head"], {})}
        for row in verdict.scores._rows()
    ]
    return to_json_value(rows)


def _figures(
    verdict: Verdict, tables: Sequence[CircuitTable], study: TextStudy | None, in_context: InContext | None
) -> dict[str, Any]:
    """Return the figures as JSON, under the names that the templates place them by."""
    figures = {}
    for kind, make_figure in check_plots.verdict_figures(verdict).items():
        if kind != "checks":  # That one shows all checks together, and the page gives each its own figure.
            figures[kind] = figure_for_page(make_figure())
    for table in tables:
        figures[f"{table.circuit}_table"] = figure_for_page(table.plot())
    if in_context:
        figures["in_context"] = figure_for_page(in_context.plot())
    if study:
        for kind in ("kinds", "distance", "match", "position"):
            figures[f"text_{kind}"] = figure_for_page(study.plot(kind))
        figures["text_passage"] = figure_for_page(study.plot("passage"), top_margin=_PASSAGE_TOP_MARGIN)
    return figures


def _score_descriptions() -> dict[str, tuple[str, str]]:
    """Return the name and the meaning of each score that the page shows for the selected head, by its column."""
    descriptions = {}
    for column in scored_kinds():
        kind = KINDS[column]
        meaning = f"Attention to {kind.attends_to}." if kind.attends_to else kind.meaning
        descriptions[column] = (score_name(column), meaning)
    return descriptions | {
        "copying": (score_name("copying"), "What it adds to the logit of whichever tokens it attends to."),
        "right_token": ("right-token logit", "What it adds to the right answer's logit, in the fifth check."),
    }


def _label_and_role_counts(verdict: Verdict, roles: dict[str, str]) -> list[dict[str, Any]]:
    """Count the heads that have a label, those that have the role that goes with it, and those that have both."""
    counts = []
    for label in ("induction", "previous_token", "duplicate_token"):
        with_label = set(verdict.scores.heads(label))
        with_role = getattr(verdict, f"{label}_heads")
        if with_role:
            counts.append(
                {
                    "label": label,
                    "role": roles[with_role[0]],
                    "with_label": len(with_label),
                    "with_role": len(with_role),
                    "with_both": len(with_label & set(with_role)),
                }
            )
    return counts


def _pattern_data(patterns: EmbeddedPatterns) -> dict[str, Any]:
    """Return one sequence's attention patterns, with an empty heatmap that the script fills for the selected head."""
    n_tokens = len(patterns.tokens)
    heatmap = pattern_trace(np.zeros((n_tokens, n_tokens)))
    heatmap.update(z=None, showscale=True, colorbar=theme.colour_bar("attention"))
    figure = theme.styled(label_patterns(go.Figure(heatmap), patterns.tokens), "", _PATTERN_HEIGHT)
    return {
        "size": n_tokens,
        "cells": patterns.decompressed_cells(),
        "figure": figure_for_page(figure, top_margin=_PATTERN_TOP_MARGIN),
    }
