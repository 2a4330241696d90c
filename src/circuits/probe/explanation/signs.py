"""Whether a node works for the answer or against it, at each span.

For a node that works on the logits, the sign is that of its direct effect in the whole model. Inside a circuit that
lacks some of its inputs, a head that suppresses the answer can seem to help. Any other node works against the answer
if its gradient says so, and an exact run of the circuit without it agrees.
"""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Int

from circuits.probe.explanation import settings
from circuits.probe.explanation.flows import Flows, mainly_feeds
from circuits.probe.explanation.logit_writes import LogitWrite
from circuits.probe.explanation.span_runner import SpanRunner
from circuits.probe.nodes import LOGITS, AnyNode


def measure_signs(
    flows: Flows, logit_writes: Mapping[AnyNode, LogitWrite], span_runner: SpanRunner
) -> Int[np.ndarray, "span node"]:
    """Return 1 or −1 for each node of the model at each span."""
    circuit = span_runner.circuit
    signs = np.ones(flows.of_nodes.shape, int)
    # A gradient that is tiny, or whose sign changes from one example to the next, says nothing.
    is_suspect = flows.node_gradients < -np.maximum(settings.WEAKEST_JOB, settings.MAINLY * flows.node_gradient_sizes)
    strong_nodes = with_strong_direct_effect(logit_writes)
    for node, write in logit_writes.items():
        index, direct_effect = circuit.graph.index[node], write.on_answer
        feeds_logits = mainly_feeds(circuit, flows, (index, circuit.end), [circuit.graph.index[LOGITS]])
        if direct_effect != 0 and (node in strong_nodes or feeds_logits):
            signs[circuit.end, index] = np.sign(direct_effect)
            is_suspect[circuit.end, index] = False

    is_suspect &= flows.of_nodes >= settings.WEAKEST_JOB
    suspects = [(index, int(span)) for index in circuit.nodes for span in np.flatnonzero(is_suspect[:, index])]
    effects = span_runner.effects([circuit.leaving([place]) for place in suspects])
    for (index, span), effect in zip(suspects, effects, strict=True):
        if effect.value < -settings.WEAKEST_JOB:
            signs[span, index] = -1
    return signs


def with_strong_direct_effect(logit_writes: Mapping[AnyNode, LogitWrite]) -> set[AnyNode]:
    """Return the nodes that work on the logits in the whole model, whatever they do in the circuit."""
    sizes = {node: abs(write.on_answer) for node, write in logit_writes.items()}
    least = settings.STRONG_DIRECT_EFFECT * max(sizes.values(), default=0)
    return {node for node, size in sizes.items() if size > least}
