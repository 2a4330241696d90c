"""Makes a patching experiment's measurements into the result that a user gets, with its provenance and warnings.

An *effect* is the metric in a patched run minus that in the unpatched one. The *provenance* records how it was made.
"""

from typing import Any

import numpy as np

from circuits.errors import as_list, warn
from circuits.probe.engine import rounding
from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.engine.interventions import Intervention
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.nodes import OtherNode
from circuits.probe.patching.effects import Effect, Sweep
from circuits.probe.tasks.metrics import prompts_hardly_differ
from circuits.probe.tasks.positions import Positions


def measure_effect(
    experiment: Experiment, intervention: Intervention, description: str, positions: Positions
) -> Effect:
    """Runs one intervention. `positions` is the user's argument, for the provenance."""
    outcome = experiment.run({description: intervention})
    fields = _shared_fields(experiment, outcome, positions)
    return Effect(per_example=outcome.effect(description), intervention=description, **fields)


def sweep_result(
    experiment: Experiment, outcome: Outcome[Any], n_columns: int, positions: Positions, **sweep_fields: Any
) -> Sweep:
    """Arranges the effects of patched runs in a grid [layer, column, example], with NaN where nothing was run.

    A column is a head, a group of heads or a position. The key of a run in `outcome.patched` is either its (layer,
    column), or the embedding or an MLP. Those two have no cell in the grid, and their effects are kept by name.
    """
    per_example = np.full((experiment.adapter.n_layers, n_columns, len(experiment.task)), np.nan)
    others = {}
    for key in outcome.patched:
        if isinstance(key, OtherNode):
            others[str(key)] = outcome.effect(key)
        else:
            layer, column = key
            per_example[layer, column] = outcome.effect(key)
    fields = _shared_fields(experiment, outcome, positions)
    return Sweep(per_example=per_example, _others=others, **fields, **sweep_fields)


def _shared_fields(experiment: Experiment, outcome: Outcome[Any], positions: Positions) -> dict[str, Any]:
    """The fields that every patching result has. It warns if the prompts hardly differ, or rounding matters."""
    task, metric = experiment.task, experiment.metric
    unpatched = experiment.unpatched_values(outcome)
    clean, corrupt = unpatched["clean"], unpatched["corrupt"]
    if prompts_hardly_differ(clean, corrupt):
        warn(
            f"clean and corrupt hardly differ on {metric.name} ({clean.mean():.3f} and {corrupt.mean():.3f}), "
            "so shares of that gap mean little"
        )
    largest_effect = max(abs(outcome.effect(key).mean()) for key in outcome.patched)
    # In 16 bits or TF32, this reruns a few examples in float32, and warns unless the effect is well above the error.
    rounding_noise = rounding.measure_noise(experiment, outcome, largest_effect)
    provenance = experiment.adapter.provenance(
        first_token=Vocabulary(experiment.adapter).describe_token(int(task.clean[0, 0])),
        examples=len(task),
        positions=_as_json(positions),
        rounding_noise=rounding_noise,
    )
    return {
        "clean": clean,
        "corrupt": corrupt,
        "metric": metric.name,
        "direction": experiment.direction,
        "provenance": provenance,
        "rows": task.rows,  # Each example's number: from 0, or its row in the task's file.
        "tokens": task.token_texts,
        "notes": task.notes,
    }


def _as_json(positions: Positions) -> list[Any] | None:
    if positions is None:
        return None
    return [position if isinstance(position, str) else np.array(position).tolist() for position in as_list(positions)]
