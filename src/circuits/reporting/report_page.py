"""Renders the HTML page of an induction report: it gathers the figures, tables and words for `page/report.html`.

The page shows a verdict, which is the outcome of five causal checks of a model's induction circuit.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from circuits.plots import check_plots, theme
from circuits.plots.attention_plots import label_patterns, pattern_trace
from circuits.plots.head_maps import score_name
from circuits.plots.label_text import escape, token_label
from circuits.probe.attention.head_kinds import ABSENT, KINDS, kinds_by_rank, scored_kinds
from circuits.probe.induction.in_context import InContext
from circuits.probe.induction.questions import QUESTIONS
from circuits.probe.induction.text_result import TextStudy
from circuits.probe.induction.verdict import Verdict
from circuits.probe.stats import as_columns
from circuits.probe.weights.table_result import CircuitTable
from circuits.reporting import text_page
from circuits.reporting.embedded_patterns import ROWS_PAST_OFFSET, EmbeddedPatterns
from circuits.reporting.frame import PageFigure, figure_for_page, render
from circuits.reporting.head_descriptions import ROLES, head_in_words, role_name
from circuits.results import to_json_value


def render_report(
    verdict: Verdict,
    *,
    tables: Sequence[CircuitTable],
    patterns: Sequence[EmbeddedPatterns],
    study: TextStudy | None,
    in_context: InContext | None,
    in_context_note: str | None,
    command: str,
    text_files: Sequence[str],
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
        text_files: The names of the text's files, if they are known.
    """
    scores = verdict.scores
    head_rows = _head_rows(verdict)
    figures = _figures(verdict, tables, in_context)
    if study:
        figures |= text_page.study_figures(study)
    score_columns = {column: score_name(column) for column in (*scored_kinds(), "copying")}  # Every head has these.
    map_menu = {}
    for kind in ("labels", *score_columns):
        map_menu[f"map_{kind}"] = score_name(kind)
        figures[f"map_{kind}"] = figure_for_page(scores.plot(kind), f"heads {score_name(kind)}")
    data_for_scripts = {
        "model": verdict.provenance["model"],
        "figures": figures,
        "views": [_pattern_data(sequence, verdict.provenance["model"]) for sequence in patterns],
        "rowsPastOffset": ROWS_PAST_OFFSET,
        "heads": head_rows,
        "shape": scores.shape,
        "colours": {label: theme.legible(kind.colour, theme.INK) for label, kind in KINDS.items()},
        "ink": theme.INK,
    }
    labels_in_use = {*(row["label"] for row in head_rows), *scored_kinds()} - {ABSENT}
    return render(
        "report.html",
        verdict=verdict,
        tables=tables,
        patterns=patterns,
        in_context=in_context,
        in_context_note=in_context_note,
        command=command,
        provenance=verdict.provenance,
        data=data_for_scripts,
        head_rows=head_rows,
        head_menu={index: row["head"] for index, row in enumerate(head_rows) if row["label"] != ABSENT},
        first_head=int(np.nan_to_num(scores["induction"], nan=-1).argmax()),  # The one that is chosen at the start.
        map_menu=map_menu,
        score_columns=score_columns,
        score_descriptions=_score_descriptions(),
        labels=[KINDS[label] for label in kinds_by_rank() if label in labels_in_use],
        roles=[(role_name(role, verdict), role.action) for heads, role in ROLES.items() if getattr(verdict, heads)],
        counts=_label_and_role_counts(verdict, head_rows),
        questions=QUESTIONS,
        head_kinds=KINDS,
        no_attention_label=ABSENT,
        **(text_page.study_variables(study, text_files) if study else {"study": None}),
    )


def _head_rows(verdict: Verdict) -> list[dict[str, Any]]:
    """Return each head's scores, its description, and its effect on the right token's logit if that was measured.

    That effect is the direct one, together with any that goes through the circuit's relays.
    """
    copying_check = verdict.checks[-1]  # Its `measurements` map each head that it tested to that effect.
    logit_effects = {head: as_columns("right_token", effect) for head, effect in copying_check.measurements.items()}
    rows = [row | head_in_words(row, verdict) | logit_effects.get(row["head"], {}) for row in verdict.scores._rows()]
    return to_json_value(rows)


def _figures(verdict: Verdict, tables: Sequence[CircuitTable], in_context: InContext | None) -> dict[str, PageFigure]:
    """Return the figures of the evidence, under the names that the template places them by."""
    figures = {}
    for kind, make_figure in check_plots.verdict_figures(verdict).items():
        if kind != "checks":  # That one shows all checks together, and the page gives each its own figure.
            figures[kind] = figure_for_page(make_figure(), f"induction {kind}")
    for table in tables:
        figures[f"{table.circuit}_table"] = figure_for_page(table.plot(), f"{table.head} {table.circuit.upper()} table")
    if in_context:
        figures["in_context"] = figure_for_page(in_context.plot(), "in-context score")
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


def _label_and_role_counts(verdict: Verdict, head_rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Count the heads that have a label, those that have the role that goes with it, and those that have both."""
    counts = []
    for label in ("induction", "previous_token", "duplicate_token"):
        role = role_name(ROLES[f"{label}_heads"], verdict)
        with_label = set(verdict.scores.heads(label))
        with_role = {row["head"] for row in head_rows if row["role"] == role}
        if with_role:
            counts.append(
                {
                    "label": label,
                    "role": role,
                    "with_label": len(with_label),
                    "with_role": len(with_role),
                    "with_both": len(with_label & with_role),
                }
            )
    return counts


def _pattern_data(patterns: EmbeddedPatterns, model: str) -> dict[str, Any]:
    """Return one sequence's attention patterns, with an empty heatmap that the script fills and sizes for a head."""
    n_tokens = len(patterns.tokens)
    colour_bar = theme.colour_bar("") | {"orientation": "h", "thickness": 8, "len": 160, "lenmode": "pixels"}
    colour_bar |= {"x": 1, "xanchor": "right", "y": 0.999, "yanchor": "top", "dtick": 0.5}
    heatmap = pattern_trace(np.zeros((n_tokens, n_tokens))).update(z=None, showscale=True, colorbar=colour_bar)
    figure = theme.styled(label_patterns(go.Figure(heatmap), patterns.tokens), "")
    every_token = {"dtick": 1, "automargin": False, "labelalias": None, "title": None, "ticks": ""}
    figure.update_xaxes(every_token, constraintoward="left").update_yaxes(every_token)
    # The key and the colour bar stand in the empty half of the picture, since a phone has no room beside it.
    figure.add_annotation(
        text="row: attending from<br>column: attended to",
        xref="paper",
        yref="paper",
        x=1,
        y=1,
        yshift=-48,
        xshift=-8,
        align="right",
        showarrow=False,
        font_size=11,
    )
    return {
        "size": n_tokens,
        "labels": [token_label(token) for token in patterns.tokens],
        "subtitle": escape(f"{model}, on {patterns.title[0].lower()}{patterns.title[1:]}"),
        "cells": patterns.decompressed_cells(),
        "figure": figure_for_page(figure, patterns.title.lower(), shows_title=True),
    }
