"""The work of `Task.accuracy`: how often a model's top token is the answer."""

from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.open_model import open_model
from circuits.probe.tasks.metrics import METRICS
from circuits.probe.tasks.task import Task
from circuits.probe.tasks.validation import require_usable_task


def accuracy(model: ModelLike, task: Task) -> float:
    with open_model(model) as adapter:
        require_usable_task(task, adapter)
        only_clean = task.copy_with(corrupt=task.clean)  # Prompts that are the same are run once.
        outcome: Outcome[str] = Experiment(adapter, only_clean, METRICS["accuracy"], "noise").run(
            {}, "Measuring accuracy"
        )
        return float(outcome.base.values.mean())
