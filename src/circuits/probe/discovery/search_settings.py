"""Every number that the search for a circuit uses. They are the same for every model and task.

Faithfulness is (circuit − empty circuit) / (whole model − empty circuit), on the task's metric. A KL here is a share of
the empty circuit's. An *exact run* is one circuit on all of the search's examples, and a *step* is one forward and
backward pass on a sample of them.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Sweep(NamedTuple):
    """One stage of learning. Its size and its pace move evenly, on a log scale, from the first value to the second."""

    sizes: tuple[float, float]  # As multiples of the circuit's size.
    paces: tuple[float, float]  # Factors on the learning rate, the gate's width and the reach.
    steps: int


@dataclass(frozen=True)
class Settings:
    # The goal
    tolerance: float = 0.03  # How far faithfulness may be from 1. Smaller differences are within a task's noise.
    max_kl: float = 0.25  # Faithfulness alone can be met by errors that cancel. This asks for the prediction too.
    negligible: float = 0.002  # A change in either figure that counts as none.

    # The cost
    exact_runs: int = 128  # The fewest that any model gets: enough to try each node of two redundant routes.
    scoring_steps: int = 8  # For the first scores, and half as many for estimates. Learning mends their noise.
    step_positions: int = 56  # Computed in a step of learning, and twice as many in one of scoring. More gain little.

    # Learning. A score starts as minus the log of an edge's rank, so a distance between scores is a ratio of ranks.
    # The first sweep comes down from where the first scores are still good, and the next three pass through the sizes
    # that a reader may want. The last sets the metric right at the size itself.
    sweeps: tuple[Sweep, ...] = (
        Sweep(sizes=(4, 1), paces=(1, 0.9), steps=12),
        Sweep(sizes=(2, 1 / 8), paces=(0.9, 0.7), steps=22),
        Sweep(sizes=(1, 1 / 8), paces=(0.7, 0.5), steps=22),
        Sweep(sizes=(1.5, 1 / 6), paces=(0.4, 0.2), steps=28),
        Sweep(sizes=(1, 1), paces=(0.2, 0.1), steps=8),
    )
    learning_rate: float = 0.65  # At first, one step can halve an edge's rank.
    gate_width: float = 0.15  # Gates are nearly 0 or 1, so that what is learned holds for the circuit itself.
    reach: float = 2.2  # Edges this far from the k-th score still move, so that one can come up from far below.
    metric_weight: float = 0.5  # On the metric's squared distance. The KL alone leaves faithfulness a tenth short.

    # Backups
    backup_edges: int = 48  # Proposed for one knock-out: a whole second route, with a dozen heads.
    backup_share: float = 1 / 2  # Of what a knock-out costs, they must restore this. Noise can break a tie for less.
    backup_node_share: float = 1 / 10  # And each of their nodes this. A head that helps by chance restores less.


SETTINGS = Settings()
_WEIGHTS_FOR_A_RUN = 200_000_000
_MOST_RUNS = 1000
_SHARE_WITH_A_SIZE = 1 / 10


def exact_run_budget(n_weights: int, size_is_given: bool, settings: Settings) -> int:
    """How many exact runs a search may make. It never depends on the clock, so that a search repeats.

    A model of under two million weights gets more, since they cost next to nothing. Most runs serve to find the
    smallest size, so a search that is given its size gets a share of them.
    """
    runs = max(settings.exact_runs, min(_MOST_RUNS, _WEIGHTS_FOR_A_RUN // n_weights))
    return int(runs * _SHARE_WITH_A_SIZE) if size_is_given else runs
