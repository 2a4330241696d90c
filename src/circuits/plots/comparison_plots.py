"""A comparison: the changes with their intervals, and a map of them."""

import re
from functools import partial

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.plots import theme
from circuits.plots.registry import Figures, figures
from circuits.probe.nodes import parse_head
from circuits.probe.stats import format_or_dash
from circuits.studies.comparison.changes import Comparison, Row, change_in, has_moved, label

_MOST_ROWS, _MOST_PANELS, _LINE, _GAP = 6, 5, 28, 78


@figures.register
def _figures(result: Comparison) -> Figures:
    cells = [row for row in result.changes if row["section"] == "heads" and re.fullmatch(r"L\d+H\d+", row["name"])]
    maps = {
        name: partial(_map, result, [row for row in cells if row["measure"] == name])
        for name in theme.column(cells, "measure")
    }
    return {"changes": partial(_changes, result), **maps}


def _changes(result: Comparison) -> go.Figure:
    """What did not change is left to the table. Changes with intervals come first, except among a circuit's."""
    every = result._groups(_MOST_ROWS)
    tested = {key for key, (rows, _) in every.items() if not np.isnan(theme.column(rows, "low")).all()}
    wanted = [key for key, (rows, _) in every.items() if any(map(has_moved, rows))] or list(every)
    wanted.sort(key=lambda key: key not in tested and result.compared != "Circuit")
    groups = {key: every[key] for key in wanted[:_MOST_PANELS]}
    left_out = len(every) - len(groups)
    sizes = [len(rows) for rows, _ in groups.values()]
    height = _LINE * sum(sizes) + _GAP * (len(sizes) - 1)
    figure = make_subplots(len(groups), 1, row_heights=sizes, vertical_spacing=_GAP / height if sizes[1:] else 0)
    for at, ((section, unit), (rows, count)) in enumerate(groups.items(), 1):
        changes = [
            np.nan_to_num(row["b"]) - np.nan_to_num(row["a"]) if section == "edges" else row["change"] for row in rows
        ]
        figure.add_scatter(
            x=changes,
            y=list(range(len(rows))),
            error_x=theme.error_bars(changes, theme.column(rows, "low"), theme.column(rows, "high")),
            mode="markers",
            cliponaxis=False,
            marker={
                "size": 9,
                "color": [theme.VERMILION if row["clear"] else "white" for row in rows],
                "line": {"color": theme.INK, "width": 1},
            },
            hovertext=[
                f"{format_or_dash(row['a'], '.3g')} to {format_or_dash(row['b'], '.3g')}<br>{change_in(row):+z.3g}"
                for row in rows
            ],
            hoverinfo="text",
            row=at,
            col=1,
        )
        names = [theme.wrapped(label(row), 24) for row in rows]
        axis = {"tickvals": list(range(len(rows))), "ticktext": names, "range": [len(rows) - 0.5, -0.5]}
        figure.update_yaxes(axis, zeroline=False, tickfont_size=11, row=at)
        cut = f"<br>the largest {len(rows)} of {count:,}" * (count > len(rows))
        figure.update_xaxes(
            title=f"change in {theme.literal(theme.words(unit))}{cut}",
            title_font_size=12,
            autorangeoptions_include=[0] if any(map(has_moved, rows)) else [-1, 1],
            nticks=5,
            row=at,
        )
    below = f"From {result.names[0]} to {result.names[1]}." + " Filled: the interval leaves out zero." * bool(
        tested & set(groups)
    )
    below += f" The table has {left_out} more kind{'s' * (left_out > 1)} of number." * bool(left_out)
    return theme.styled(figure, "What changed", height + 130, below, showlegend=False)


def _map(result: Comparison, rows: list[Row]) -> go.Figure:
    heads = [parse_head(row["name"]) for row in rows]
    values = np.full(np.max(heads, 0) + 1, np.nan)
    hover = np.full(values.shape, "", object)
    for head, row in zip(heads, rows, strict=True):
        values[head], hover[head] = row["change"], f"{head}: {change_in(row):+z.3f}"
    title = f"{theme.words(rows[0]['measure']).capitalize()}, from {result.names[0]} to {result.names[1]}"
    return theme.signed_grid(values, hover.tolist(), title, f"change in {theme.words(rows[0]['unit'])}")
