"""Places each edge of a circuit at the spans where it matters, and closes it at all others.

Each edge gets the span with its largest flow. Further places are added in the order of their flows, until an exact run
shows that the placed circuit does what the whole circuit does, or until edges have two spans on average.
"""

import numpy as np
from jaxtyping import Float

from circuits.probe.discovery.circuit_runner import KL, METRIC
from circuits.probe.explanation import settings
from circuits.probe.explanation.span_circuit import Placement
from circuits.probe.explanation.span_runner import SpanRunner


def place_edges(flows: Float[np.ndarray, "span edge"], span_runner: SpanRunner) -> Placement:
    """Return the placement, which is chosen on the runner's task."""
    runner = span_runner.runner
    gap = abs((runner.clean - runner.empty)[:, METRIC].mean())
    empty_kl = runner.empty[:, KL].mean()
    *sparse, fullest = (_largest_flows(flows, average) for average in settings.SPANS_PER_EDGE)
    for placement in sparse:
        change = span_runner.run({"placed": placement})["placed"] - span_runner.whole_circuit
        keeps_metric = abs(change[:, METRIC]).mean() <= settings.PLACEMENT_TOLERANCE * gap
        keeps_kl = change[:, KL].mean() <= settings.PLACEMENT_TOLERANCE * empty_kl
        if keeps_metric and keeps_kl:
            return placement
    return fullest


def _largest_flows(flows: Float[np.ndarray, "span edge"], spans_per_edge: float) -> Placement:
    """Each edge's best span, and the best of the other places. An edge is never placed where it has no flow."""
    n_edges = flows.shape[1]
    priority = flows.copy()
    priority[flows.argmax(0), np.arange(n_edges)] = np.inf
    placement = np.zeros(flows.shape, bool)
    placement.flat[np.argsort(-priority, axis=None, kind="stable")[: int(spans_per_edge * n_edges)]] = True
    return placement & (flows > 0)
