"""The examples on which a circuit is explained: those that choose its groups, and those that test them."""

from collections import Counter
from typing import Any

import numpy as np

from circuits import progress
from circuits.errors import CircuitsError
from circuits.probe.discovery import faithfulness
from circuits.probe.discovery.circuit_runner import ACCURACY, CircuitRunner
from circuits.probe.discovery.holdout import split_examples
from circuits.probe.discovery.task_example import first_example
from circuits.probe.explanation import read_positions
from circuits.probe.explanation.deciding_token import at_deciding_token, has_long_answers
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.tasks.metrics import Metric
from circuits.probe.tasks.spans import OTHER, spans_of
from circuits.probe.tasks.task import Task


class Examples:
    """A task, split as `discover` splits it, in which each example is one prediction.

    Attributes:
        choosing: The runner of the examples on which everything is chosen. Its unpatched runs are made.
        testing: That of the held-out examples, or of the same rows if there are too few to hold any out.
        spans: The spans of the former.
        shown: The index among them of the example that the figure shows.
        shown_spans: The name of the span of each of its tokens.
    """

    def __init__(
        self, adapter: Adapter, task: Task, metric: Metric, memory_mb: int | None, rng: np.random.Generator
    ) -> None:
        self._task = task
        seen, held_out, _ = split_examples(task)
        n_rows, draws = read_positions.rows_and_draws(len(seen), adapter.n_weights)
        seen = seen.subset(np.sort(rng.permutation(len(seen))[:n_rows]))
        decided = at_deciding_token(adapter, seen, memory_mb)
        if decided is None:
            raise CircuitsError("no token tells an answer from its wrong answer, as when one is the start of the other")
        self._seen = decided
        self._held_out = None if held_out is None else at_deciding_token(adapter, held_out, memory_mb)
        self._n_undecided = len(seen) + len(held_out or ()) - len(self._seen) - len(self._held_out or ())

        def runner_of(rows: Task, draws: int) -> CircuitRunner:
            examples = read_positions.at_one_position(rows, rng, draws)
            return CircuitRunner(adapter, examples, metric, memory_mb, search_rng=rng)  # So it keeps its records.

        self.choosing = runner_of(self._seen, draws)
        self.testing = runner_of(self._held_out or self._seen, draws=1)
        with progress.step("Running the task"):
            self.choosing.run({})
        self.spans = spans_of(self.choosing.task)
        self.shown = self._typical_example()
        length = self.choosing.task.lengths[self.shown]
        self.shown_spans = [self.spans.names[span] for span in self.spans.at[self.shown, :length]]

    def split_note(self) -> str:
        if self._held_out is None:
            return "There are too few different pairs to hold any out, so the figures flatter the groups."
        return f"The groups were made on {len(self._seen)} pairs. The figures are from {len(self._held_out)} others."

    def _notes_on_predictions(self) -> list[str]:
        notes = []
        if self._task.answers.shape[1] > 1:
            notes.append("The figures are for one position of each pair, which the seed drew.")
        if has_long_answers(self._task):
            notes.append(
                "For an answer of several tokens, the figures and the accuracy are for the token that decides it."
            )
        if self._n_undecided:
            notes.append(
                f"No token tells the answer from the wrong one in {self._n_undecided} pairs, which were left out."
            )
        return notes

    def fields(self, notes: tuple[str, ...], settings: dict[str, Any]) -> dict[str, Any]:
        """The fields of an `Explanation` that describe its task. `settings` go into the provenance."""
        self.testing.run({})
        notes += tuple(self._notes_on_predictions())
        held_out_rows = [] if self._held_out is None else list(self._held_out.rows)
        accuracies = [runner.clean[:, ACCURACY].mean() for runner in (self.choosing, self.testing)]
        example = first_example(self.choosing.adapter, self.choosing.task.subset([self.shown]))
        of_split = {
            "examples": len(self._task),
            "searched": len(self._seen),
            "held_out": len(held_out_rows),
            "held_out_rows": held_out_rows,
        }
        settings = settings | of_split | self._task.provenance
        return {
            "spans": self.spans.names,
            "unchanged": self._unchanged_spans(),
            "example": example | {"spans": self.shown_spans},
            "accuracy": float(np.average(accuracies, weights=[len(self._seen), len(held_out_rows)])),
            **faithfulness.task_fields(
                self.testing, notes, rounding_noise=faithfulness.rounding_noise(self.testing), **settings
            ),
        }

    def _typical_example(self) -> int:
        """The first example that has the commonest set of spans, and that the model gets right if any such is."""
        lengths = self.choosing.task.lengths
        present = [frozenset(at[:length].tolist()) for at, length in zip(self.spans.at, lengths, strict=True)]
        ((commonest, _),) = Counter(present).most_common(1)
        is_right = self.choosing.clean[:, ACCURACY]
        return max(range(len(present)), key=lambda example: (present[example] == commonest, is_right[example]))

    def _unchanged_spans(self) -> tuple[str, ...]:
        task = self.choosing.task
        changed = set(self.spans.at[(task.clean != task.corrupt) & task.unpadded].tolist())
        present = set(self.spans.at[task.unpadded].tolist())
        names = [name for index, name in enumerate(self.spans.names) if index in present - changed]
        return tuple(sorted(names, key=lambda name: name == OTHER))
