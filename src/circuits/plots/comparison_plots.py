"""Figures of what changed between two models or results: the largest changes, and heatmaps of each head's change.

A `Comparison` has a row for each number, with its values `a` and `b`, the `change`, and that change's 95% interval from
`low` to `high`, which is NaN if there is none. A change is `clear` if its interval leaves out zero. Rows are grouped by
their `unit` and their `section`: "overall", "roles" (such as the best induction head), "heads" or "edges".
"""

import re
from collections import defaultdict
from functools import partial

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.plots import theme
from circuits.plots.error_bars import error_bars
from circuits.plots.label_text import escape, with_spaces, wrap
from circuits.plots.layer_heatmap import signed_heatmap
from circuits.plots.registry import Figures, figures
from circuits.probe.nodes import parse_head
from circuits.probe.stats import format_or_dash
from circuits.studies.comparison.comparison_result import (
    Comparison,
    Row,
    RowGroup,
    change_with_interval,
    change_with_missing_as_zero,
    has_changed,
    row_label,
)

_MAX_PANELS = 5  # So that the figure fits on a page. The table has the rest.
_MAX_ROWS_PER_PANEL = 6  # A group that is too long is cut to this many rows, those with the largest changes.
_ROW_PIXELS = 28  # Enough for a label of two lines.
_PIXELS_BETWEEN_PANELS = 78  # Enough for an axis and its title.


@figures.register
def _comparison_figures(result: Comparison) -> Figures:
    head_rows_by_measure = defaultdict(list)
    for row in result.changes:
        if row["section"] == "heads" and re.fullmatch(r"L\d+H\d+", row["name"]):
            head_rows_by_measure[row["measure"]].append(row)
    heatmaps = {measure: partial(_draw_head_changes, result, rows) for measure, rows in head_rows_by_measure.items()}
    return {"changes": partial(_draw_changes, result), **heatmaps}


def _draw_changes(result: Comparison) -> go.Figure:
    """Draw a panel for each group of rows in which something changed, or for the first groups if nothing did."""
    groups = list(result._row_groups(_MAX_ROWS_PER_PANEL).values())
    shown = [group for group in groups if any(map(has_changed, group.rows))]
    if not shown:
        shown = list(groups)
    # Groups with intervals go first, except between two circuits, whose edges matter most and have no intervals.
    if result.compared != "Circuit":
        shown.sort(key=_has_intervals, reverse=True)
    shown = shown[:_MAX_PANELS]

    row_counts = [len(group.rows) for group in shown]
    height = _ROW_PIXELS * sum(row_counts) + _PIXELS_BETWEEN_PANELS * (len(shown) - 1)
    spacing = _PIXELS_BETWEEN_PANELS / height if len(shown) > 1 else 0
    figure = make_subplots(rows=len(shown), cols=1, row_heights=row_counts, vertical_spacing=spacing)
    for panel, group in enumerate(shown, start=1):
        _add_panel(figure, group, panel)

    subtitle = f"From {result.names[0]} to {result.names[1]}."
    if any(map(_has_intervals, shown)):
        subtitle += " Filled: the interval leaves out zero."
    n_left_out = len(groups) - len(shown)
    if n_left_out:
        kinds = "kind" if n_left_out == 1 else "kinds"
        subtitle += f" The table has {n_left_out} more {kinds} of number."
    return theme.styled(figure, "What changed", height=height + 130, subtitle=subtitle, showlegend=False)


def _has_intervals(group: RowGroup) -> bool:
    return any(not np.isnan(row["low"]) for row in group.rows)


def _add_panel(figure: go.Figure, group: RowGroup, panel: int) -> None:
    """Draw a dot for each change in a group, with its interval. The dot is filled if the interval excludes zero."""
    rows = group.rows
    # If only one of the two circuits has an edge, its score in the other counts as zero.
    changes = [change_with_missing_as_zero(row) if row["section"] == "edges" else row["change"] for row in rows]
    y = list(range(len(rows)))
    figure.add_scatter(
        x=changes,
        y=y,
        error_x=error_bars(changes, lows=[row["low"] for row in rows], highs=[row["high"] for row in rows]),
        mode="markers",
        cliponaxis=False,
        marker={
            "size": 9,
            "color": [theme.VERMILION if row["clear"] else "white" for row in rows],
            "line": {"color": theme.INK, "width": 1},
        },
        hovertext=[_hover_text(row) for row in rows],
        hoverinfo="text",
        row=panel,
        col=1,
    )
    figure.update_yaxes(
        tickvals=y,
        ticktext=[wrap(row_label(row), 24) for row in rows],
        range=[len(rows) - 0.5, -0.5],
        zeroline=False,
        tickfont_size=11,
        row=panel,
    )
    axis_title = f"change in {escape(with_spaces(rows[0]['unit']))}"
    if group.total > len(rows):
        axis_title += f"<br>the largest {len(rows)} of {group.total:,}"
    # Where nothing changed, a wide axis keeps rounding errors from looking large.
    included = [0] if any(map(has_changed, rows)) else [-1, 1]
    figure.update_xaxes(title=axis_title, title_font_size=12, autorangeoptions_include=included, nticks=5, row=panel)


def _hover_text(row: Row) -> str:
    a = format_or_dash(row["a"], ".3g")
    b = format_or_dash(row["b"], ".3g")
    return f"{a} to {b}<br>{change_with_interval(row):+z.3g}"


def _draw_head_changes(result: Comparison, rows: list[Row]) -> go.Figure:
    """Draw a heatmap of layers by heads, from rows that each hold one head's change in the same measure."""
    heads = [parse_head(row["name"]) for row in rows]
    shape = np.max(heads, axis=0) + 1
    changes = np.full(shape, np.nan)
    hover = np.full(shape, "", object)
    for head, row in zip(heads, rows, strict=True):
        changes[head] = row["change"]
        hover[head] = f"{head}: {change_with_interval(row):+z.3f}"
    title = f"{with_spaces(rows[0]['measure']).capitalize()}, from {result.names[0]} to {result.names[1]}"
    return signed_heatmap(changes, hover.tolist(), title=title, unit=f"change in {with_spaces(rows[0]['unit'])}")
