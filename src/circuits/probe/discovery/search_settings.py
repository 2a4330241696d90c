"""The settings of the search for a circuit. They are the same for every model and task.

Faithfulness is (circuit − empty circuit) / (whole model − empty circuit), on the task's metric. A KL here is a share of
the empty circuit's. An *exact run* is one circuit on all of the search's examples, and a *step* is one forward and
backward pass on a sample of them.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    # The goal
    tolerance: float = 0.03  # How far faithfulness may be from 1. Smaller differences are within a task's noise.
    max_kl: float = 0.25  # Faithfulness alone can be met by errors that cancel. This asks for the prediction too.
    negligible: float = 0.002  # A change in either figure that counts as none.

    # The cost
    exact_runs: int = 128  # The fewest that any model gets: enough to try each node of two redundant routes.
    scoring_steps: int = 8  # For the first scores, and half as many for estimates. Learning mends their noise.
    learning_steps: int = 104  # At most. A task with few tokens has less to teach, and gets fewer.
    step_positions: int = 56  # In a step of learning, and twice that in scoring. With fewer, the weights are the cost.

    # Learning. A score starts as minus the log of an edge's rank, so a distance between scores is a ratio of ranks.
    sizes: tuple[float, float] = (1 / 8, 1.4)  # As multiples of the circuit's: those that a reader may want.
    learning_rate: float = 0.45  # At first, two steps can halve an edge's rank. It falls evenly to a tenth of this.
    gate_width: float = 0.22  # Gates are nearly 0 or 1, so that what is learned holds for the circuit itself.
    reach: float = 2.4  # Edges this far from the k-th score still move, so that one can come up from far below.
    metric_weight: float = 0.5  # On the metric's squared distance. The KL alone leaves faithfulness a tenth short.

    # Backups
    backup_edges: int = 48  # Proposed for one knock-out: a whole second route, with a dozen heads.
    # Of what a knock-out costs, a backup with new nodes must restore this, since noise can break a tie for less. Half
    # as much is asked of those nodes themselves, and of a backup that has none.
    backup_share: float = 1 / 2
    backup_node_share: float = 1 / 10  # Each new node must restore this. A head that helps by chance restores less.


SETTINGS = Settings()
_WEIGHTS_FOR_A_RUN = 200_000_000
_MOST_RUNS = 1000
_HALVING_SIZE = 100  # A search for so many edges gets half of the runs.
RUNS_FOR_A_KNOCK_OUT = 8  # The model, the circuit, and three proposals, each with the node and without it.
_FEWEST_RUNS = 3 + RUNS_FOR_A_KNOCK_OUT  # Three settle the circuit.


def exact_run_budget(n_weights: int, max_edges: int | None, settings: Settings) -> int:
    """How many exact runs may decide on a circuit and its backups. It never depends on the clock, so a search repeats.

    A model of under two million weights gets more, since they cost next to nothing. A search that is given its size
    gets fewer, the larger that is: its runs cost more, and could try only a few of the circuit's parts.
    """
    runs = max(settings.exact_runs, min(_MOST_RUNS, _WEIGHTS_FOR_A_RUN // n_weights))
    return max(_FEWEST_RUNS, runs * _HALVING_SIZE // (_HALVING_SIZE + (max_edges or 0)))
