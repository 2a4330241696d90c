"""The thresholds by which a circuit is simplified into a mechanism. They are the same for every model and task.

Flows and effects are shares of the task's effect. `flows.py` estimates a flow by gradients, and an effect is exact.
"""

# Placing the edges
SPANS_PER_EDGE = (1.0, 1.5, 2.0)  # The averages that are tried in turn.
PLACEMENT_TOLERANCE = 0.02  # Of the faithfulness in a typical example, and of the KL as a share of the empty circuit's.
NEGLIGIBLE_FLOW = 1e-4  # An edge is placed where it has less only if no other placement will do.

# Jobs
WEAKEST_JOB = 0.01  # The flow out of a node at a span, below which the node has no job there.
WEAKEST_MEMBER = 0.1  # Of the largest flow in its group. A sharp softmax magnifies noise to less than this.
SURE_MEMBER = 0.04  # A job with this much flow stays in its group, however large the others' are.
STRONG_DIRECT_EFFECT = 0.2  # Of the largest among the nodes. A node with such an effect works on the logits.
MAINLY = 0.5  # "Mainly" is more than this share: of a node's flow, of a gradient's size, or of a head's attention.

# Groups. Each further one makes the figure harder to read, so the first few need less.
FEW_GROUPS = 8
SURE_FLOW = 0.05  # Among the first few, it is enough: one of two routes that stand in for each other has no effect.
WEAKEST_EFFECT = 0.02  # What a group with less flow needs, or nodes that the gradients overlooked.
WEAKEST_AMONG_MANY = 0.05  # The effect that all later groups need.
MOST_GROUPS = 12  # Of heads, and as many of MLPs. A figure with more does not fit a page.
MOST_SET_TESTS = 24  # Exact runs in the search for overlooked nodes.

# Links
WEAKEST_LINK = 0.05  # A weaker flow is a link only if it is the strongest into a group, or out of one.
MOST_LINKS = 32  # Apart from those. Each costs an exact run.

# What a node writes to the logits. A token counts as raised or lowered if it passes both of these.
CLEAR_LOGIT_CHANGE = 2.5  # Standard deviations of the node's change to all tokens' logits.
NOTABLE_LOGIT_CHANGE = 0.05  # Of the largest change that any node makes to a span's token.


def weakest_effect(n_groups: int) -> float:
    """The effect that earns a place beside so many groups."""
    return WEAKEST_EFFECT if n_groups < FEW_GROUPS else WEAKEST_AMONG_MANY
