"""The thresholds by which a circuit is simplified into a mechanism. They are the same for every model and task.

A *flow* is a share of the task's effect, as `flows.py` estimates it.
"""

# Placing the edges
SPANS_PER_EDGE = (1.0, 1.5, 2.0)  # The averages that are tried in turn.
PLACEMENT_TOLERANCE = 0.02  # Of the faithfulness in a typical example, and of the KL as a share of the empty circuit's.

# Groups
WEAKEST_JOB = 0.01  # The flow out of a node at a span, below which the node has no job there.
WEAKEST_MEMBER = 0.1  # A job needs this share of the largest flow in its group. Noise that a sharp softmax magnifies
SURE_MEMBER = 0.04  # can give it less. With this much flow it needs no such share.
WEAKEST_GROUP = 0.05  # A group needs this much flow out of its nodes together, and as large an exact effect,
SURE_GROUP = 0.5  # unless its flow is this large. One of two routes that stand in for each other has no effect alone.
MOST_GROUPS = 12  # Of heads, and as many of MLPs. A figure with more does not fit a page.
MOST_RETRIED = 8  # Nodes in no group that get an exact run, if those nodes together have the effect of a group.
MAINLY = 0.5  # A node "mainly" feeds those that get more than this share of its flow.
STRONG_DIRECT_EFFECT = 0.2  # Of the largest among the nodes. A node with such an effect works on the logits.

# Links
WEAKEST_LINK = 0.05  # A weaker flow is a link only if it is the strongest into a group, or out of one.
MOST_LINKS = 48  # Apart from those. Each costs an exact run.

# What a node writes to the logits. A token counts as raised or lowered if it passes both of these.
CLEAR_LOGIT_CHANGE = 2.0  # Standard deviations of the node's change to all tokens' logits.
NOTABLE_LOGIT_CHANGE = 0.05  # Of the largest change that any node makes to a span's token.
