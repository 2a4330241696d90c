"""The user's own task in a survey: its metric in one model, and the effect of patching each of that model's heads."""

import warnings
from typing import Any

import numpy as np
from transformer_lens.model_bridge import TransformerBridge

from circuits.errors import CircuitsWarning, require, require_choice
from circuits.probe.patching.patch import patch_heads
from circuits.probe.stats import as_columns, estimate, proportion
from circuits.probe.tasks.files import prompt_pairs
from circuits.probe.tasks.metrics import METRICS, choose_metric, prompts_hardly_differ
from circuits.probe.tasks.task import Task
from circuits.studies.survey.text_pairs import TextPairs

# The KL divergence from the clean run is zero on the clean prompts, at every step.
_METRICS = [name for name, metric in METRICS.items() if not metric.needs_clean_run]


def read_task(task: Any, metric: str | None) -> Task | TextPairs | None:
    """Return the user's task in a form that a worker can be sent. What is wrong with it for every model is refused."""
    if task is None:
        require(metric is None, "a metric needs a task")
        return None
    if metric is not None:
        require_choice("the metric of a survey", metric, _METRICS)
    if isinstance(task, Task):
        choose_metric(metric, task)
        return task
    pairs = task if isinstance(task, TextPairs) else TextPairs(prompt_pairs.read(task))
    rows, bad_rows = pairs.table.rows, pairs.table.bad_rows
    prompt_pairs.refuse_or_skip_bad_rows(bad_rows, len(rows) + len(bad_rows), pairs.skip_bad)
    return pairs


def measure_task(model: TransformerBridge, task: Task | TextPairs, metric: str | None) -> dict[str, Any]:
    """Return the keys that a task adds to a model's row. The effects are those of `patch_heads`, by its defaults."""
    if isinstance(task, TextPairs):
        task = Task.from_prompts(model, task.table, verbatim=task.verbatim, skip_bad=task.skip_bad)
    with warnings.catch_warnings():
        # That is to be expected early in training. The row says it in `does_task`.
        warnings.filterwarnings("ignore", "clean and corrupt hardly differ", CircuitsWarning)
        sweep = patch_heads(model, task, metric=metric)
    effects = [row for row in sweep._rows() if not np.isnan(row["effect"])]  # A layer may have no attention.
    mean = proportion if sweep.metric == "accuracy" else estimate
    return {
        "metric_name": sweep.metric,
        **as_columns("metric", mean(sweep.clean)),
        **as_columns("corrupt_metric", mean(sweep.corrupt)),
        "does_task": not prompts_hardly_differ(sweep.clean, sweep.corrupt),
        "effects": [{key: row[key] for key in ("head", "effect", "low", "high")} for row in effects],
        "task_sha256": sweep.provenance["task_sha256"],
        "task_notes": sweep.notes,
    }
