"""Places each edge of a circuit at the spans where it matters, and closes it at all others.

Each edge gets the span with its largest flow. Further places are added in the order of their flows, until an exact run
shows that the placed circuit does what the whole circuit does, or until edges have two spans on average. If none of
those placements is close enough, the closest is taken.
"""

import numpy as np
from jaxtyping import Float

from circuits.probe.discovery.circuit_runner import KL, METRIC
from circuits.probe.discovery.edge_gradients import SMALLEST_KL
from circuits.probe.explanation import settings
from circuits.probe.explanation.span_circuit import Placement
from circuits.probe.explanation.span_runner import SpanRunner


def place_edges(flows: Float[np.ndarray, "span edge"], span_runner: SpanRunner) -> Placement:
    """Return the placement, which is chosen on the runner's task."""
    runner = span_runner.runner
    gap = abs(runner.gaps.mean())
    empty_kl = max(runner.empty[:, KL].mean(), SMALLEST_KL)
    with_flow = np.where(flows >= settings.NEGLIGIBLE_FLOW, flows, 0)
    candidates = [_largest_flows(with_flow, average) for average in settings.SPANS_PER_EDGE]
    # An edge behind a saturated softmax may be needed, and have only a trace of a flow that points to its span.
    fullest = _largest_flows(flows, settings.SPANS_PER_EDGE[-1])
    if not np.array_equal(fullest, candidates[-1]):
        candidates.append(fullest)
    errors = []
    for placement in candidates:
        change = span_runner.run({"placed": placement})["placed"] - span_runner.whole_circuit
        errors.append(max(abs(change[:, METRIC]).mean() / gap, change[:, KL].mean() / empty_kl))
        if errors[-1] <= settings.PLACEMENT_TOLERANCE:
            break
    return candidates[np.argmin(errors)]


def _largest_flows(flows: Float[np.ndarray, "span edge"], spans_per_edge: float) -> Placement:
    """Each edge's best span, and the best of the other places. An edge is never placed where it has no flow."""
    n_edges = flows.shape[1]
    priority = flows.copy()
    priority[flows.argmax(0), np.arange(n_edges)] = np.inf
    placement = np.zeros(flows.shape, bool)
    placement.flat[np.argsort(-priority, axis=None, kind="stable")[: int(spans_per_edge * n_edges)]] = True
    return placement & (flows > 0)
