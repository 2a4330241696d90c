"""Places each edge of a circuit at the spans where it matters, and closes it at all others.

Each edge gets the span with its largest flow. Further places are added in the order of their flows, until an exact run
shows that the placed circuit does what the whole circuit does, or until edges have two spans on average.
"""

import numpy as np
from jaxtyping import Float

from circuits.probe.discovery.circuit_runner import KL, METRIC, CircuitRunner
from circuits.probe.explanation import settings
from circuits.probe.explanation.span_circuit import Placement, SpanCircuit
from circuits.probe.tasks.spans import Spans


def place_edges(
    circuit: SpanCircuit, flow_sizes: Float[np.ndarray, "span edge"], runner: CircuitRunner, spans: Spans
) -> Placement:
    """Return the placement, which is chosen on the runner's task."""
    *sparse, fullest = (_largest_flows(flow_sizes, average) for average in settings.SPANS_PER_EDGE)
    whole, *placed = circuit.run(runner, spans, dict(enumerate([circuit.everywhere(), *sparse]))).values()
    gap = abs((runner.clean - runner.empty)[:, METRIC].mean())
    empty_kl = runner.empty[:, KL].mean()
    for placement, measured in zip(sparse, placed, strict=True):
        keeps_metric = abs(measured - whole)[:, METRIC].mean() <= settings.PLACEMENT_TOLERANCE * gap
        keeps_kl = (measured - whole)[:, KL].mean() <= settings.PLACEMENT_TOLERANCE * empty_kl
        if keeps_metric and keeps_kl:
            return placement
    return fullest


def _largest_flows(flow_sizes: Float[np.ndarray, "span edge"], spans_per_edge: float) -> Placement:
    """Each edge's best span, and the best of the other places. An edge is never placed where it has no flow."""
    n_edges = flow_sizes.shape[1]
    priority = flow_sizes.copy()
    priority[flow_sizes.argmax(0), np.arange(n_edges)] = np.inf
    placement = np.zeros(flow_sizes.shape, bool)
    placement.flat[np.argsort(-priority, axis=None, kind="stable")[: int(spans_per_edge * n_edges)]] = True
    return placement & (flow_sizes > 0)
