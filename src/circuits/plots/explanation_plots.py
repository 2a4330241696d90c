"""The figures of an explanation: its mechanism, and the graph of its edges."""

from functools import partial

import plotly.graph_objects as go

from circuits.plots import theme
from circuits.plots.edge_diagram import draw_explained_edges
from circuits.plots.mechanism_diagram import draw_mechanism
from circuits.plots.registry import Figures, figures
from circuits.probe.explanation.explanation import Explanation


@figures.register
def _explanation_figures(result: Explanation) -> Figures:
    def instead(why: str) -> go.Figure:
        return theme.only_text(result.provenance["model"], why)

    no_circuit = partial(instead, "There is no circuit to explain.")
    no_groups = partial(instead, "No node is strong enough for a group.") if result.edges else no_circuit
    return {
        "mechanism": partial(draw_mechanism, result) if result.groups else no_groups,
        "graph": partial(draw_explained_edges, result) if result.edges else no_circuit,
    }
