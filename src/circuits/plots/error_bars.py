"""Draw estimates with their 95% confidence intervals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from circuits.plots import theme
from circuits.probe.stats import Estimate, format_or_dash


class LabelledBar(NamedTuple):
    """One bar of a chart: its label, its value with an interval, and its colour."""

    label: str
    estimate: Estimate
    colour: str


def error_bars(values: ArrayLike, lows: ArrayLike, highs: ArrayLike) -> dict[str, Any]:
    """Return a trace's `error_x` or `error_y`, from `lows` to `highs`. A value whose low end is NaN gets no bar."""
    values, lows, highs = (np.array(column, float) for column in (values, lows, highs))
    above = np.where(np.isnan(lows), np.nan, highs - values)
    below = np.where(np.isnan(lows), np.nan, values - lows)
    return {"array": above, "arrayminus": below, "color": theme.INK, "thickness": 1, "width": 3}


def error_bars_from_rows(rows: Sequence[dict[str, Any]], name: str) -> dict[str, Any]:
    """Return the error bars of a table's column `name`, whose interval is in `name`_low and `name`_high."""
    return error_bars(
        values=[row[name] for row in rows],
        lows=[row[f"{name}_low"] for row in rows],
        highs=[row[f"{name}_high"] for row in rows],
    )


def horizontal_bars(bars: list[LabelledBar], number_format: str) -> go.Bar:
    """Return a trace of horizontal bars with error bars. Each bar's value is written after its label."""
    values, lows, highs = np.array([[bar.estimate.value, bar.estimate.low, bar.estimate.high] for bar in bars]).T
    return go.Bar(
        y=[f"{bar.label}  <b>{format_or_dash(bar.estimate.value, number_format)}</b> " for bar in bars],
        x=values,
        orientation="h",
        marker_color=[bar.colour for bar in bars],
        error_x=error_bars(values, lows, highs),
        hovertext=[format(bar.estimate, number_format) for bar in bars],
        hoverinfo="text",
    )
