"""The result of a survey, which tests many models or checkpoints for an induction circuit: a row for each model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from circuits.errors import warn
from circuits.probe.induction.phase_change import PHASE_CHANGE_ACCURACY, phase_change_step
from circuits.results import Result
from circuits.token_ranges import describe_probes

Row = dict[str, Any]

N_LEADING_HEADS = 5  # As many as one figure can tell apart.
_ROWS_IN_REPR = 30
_COLUMNS = (
    "model",
    "revision",
    "run",  # The folder or the name of the training run, if the model is one of its checkpoints.
    "step",
    # "absent" if the model does not predict repeated tokens, "unconfirmed" if it does but a causal check of the circuit
    # failed, and otherwise "confirmed".
    "verdict",
    # "key" if previous-token heads feed the induction heads' keys (K-composition), "query" if duplicate-token heads
    # feed their queries (Q-composition), or "both". None unless confirmed, with composition measured.
    "route",
    "accuracy",  # On repeated random tokens, with its confidence interval.
    "accuracy_low",
    "accuracy_high",
    "induction",  # The highest induction score of any head.
    "previous_token",  # The highest previous-token score of any head.
    "induction_heads",
)
# The task's metric on its clean prompts and on its corrupt ones, each with its confidence interval.
_TASK_COLUMNS = ("metric", "metric_low", "metric_high", "corrupt_metric", "corrupt_metric_low", "corrupt_metric_high")
_LAST_COLUMNS = (
    "same_weights_as",  # An earlier model of the survey with exactly these weights.
    "error",
)


@dataclass(frozen=True, eq=False, repr=False)
class Survey(Result):
    """Whether each of several models has an induction circuit.

    Attributes:
        models: A row for each model, with its `model`, `revision`, `run` and `step`. A model that failed has an
            `error`. Any other has the columns of `to_frame`, its `weights_sha256`, every head's scores under `heads`,
            and the full result of `confirm` under `circuit`. With a task, it has each head's effect under `effects`.
        provenance: The survey's settings, and the versions of the libraries.
    """

    models: tuple[dict[str, Any], ...]
    provenance: dict[str, Any]

    @property
    def runs(self) -> tuple[Row, ...]:
        """A row for each training run of several checkpoints, with its `run`, `change_step` and `leading_heads`."""
        return tuple(
            {"run": run, "change_step": phase_change_step(rows), "leading_heads": leading_heads(rows)}
            for run, rows in self._curves().items()
        )

    @property
    def change_step(self) -> int | None:
        """The first step at which accuracy on repeats has risen to 50%. None without one, or with several runs."""
        runs = self.runs
        return runs[0]["change_step"] if len(runs) == 1 else None

    @property
    def leading_heads(self) -> tuple[str, ...]:
        """The heads with the largest effects on the task at any step of the survey's one run, or in its one model."""
        runs = self.runs
        if len(runs) == 1:
            return runs[0]["leading_heads"]
        return leading_heads(self.models) if len(self.models) == 1 else ()

    @property
    def _metric_name(self) -> str | None:
        """The name of the task's metric, or None if no task was measured."""
        return next((row["metric_name"] for row in self.models if "metric_name" in row), None)

    def _curves(self) -> dict[str, list[Row]]:
        """Return the measured checkpoints of each run that has several, in the order of their steps."""
        checkpoints = defaultdict(list)
        for row in self.models:
            if row["run"] is not None and row["step"] is not None:
                checkpoints[row["run"]].append(row)
        return {
            run: sorted((row for row in rows if "error" not in row), key=lambda row: row["step"])
            for run, rows in checkpoints.items()
            if len(rows) > 1
        }

    def _main_figures(self) -> list[str]:
        """Return the kinds of figure that together show every measured model, the default first."""
        curves = self._curves()
        kinds = []
        if not any(curves.values()) or any(row["run"] not in curves for row in self.models if "error" not in row):
            kinds.append("models")
        if any(curves.values()):
            kinds.append("steps")
        if self._metric_name:
            kinds.append("task")
        return kinds

    def _json_fields(self) -> dict[str, Any]:
        derived = {"change_step": self.change_step, "leading_heads": self.leading_heads, "runs": self.runs}
        return derived | super()._json_fields()

    def _rows(self) -> list[Row]:
        columns = _COLUMNS + _TASK_COLUMNS if self._metric_name else _COLUMNS
        followed_heads = [*self.leading_heads, *(head for run in self.runs for head in run["leading_heads"])]
        rows = []
        for model in self.models:
            row = {column: model.get(column) for column in columns}
            heads = row["induction_heads"]
            row["induction_heads"] = " ".join(heads) if heads else ""
            effects = effects_by_head(model)
            row |= {f"effect_{head}": effects.get(head, {}).get("effect") for head in followed_heads}
            rows.append(row | {column: model.get(column) for column in _LAST_COLUMNS})
        return rows

    def _summary(self) -> str:
        lines = []
        for row in self.models[:_ROWS_IN_REPR]:
            if "error" in row:
                lines.append(f"{model_label(row)}: {row['error']}")
            else:
                lines.append(f"{model_label(row)}: {row['verdict']}, accuracy {row['accuracy']:.0%}")
        if len(self.models) > _ROWS_IN_REPR:
            lines.append(f"and {len(self.models) - _ROWS_IN_REPR:,} more")
        return "\n".join(lines + self._findings())

    def _findings(self) -> list[str]:
        """Return a line on each run, on a final model that is on no curve, on narrowed probes, and on the task."""
        curves = self._curves()
        lines = [f"{run}: {_describe_change(rows)}{_describe_task(rows)}" for run, rows in curves.items() if rows]
        for row in self.models:
            if "error" not in row and row["run"] in curves and row["step"] is None:
                lines.append(
                    f"{model_label(row)}: The final model is {row['verdict']}, and on no curve: it has no step."
                )
            is_last_of_run = any(rows and row is rows[-1] for rows in curves.values())
            if "error" not in row and (is_last_of_run or row["run"] not in curves):
                limits = describe_probes(row["circuit"]["provenance"])
                if limits:
                    lines.append(f"{model_label(row)} was tested {limits}.")
            if "effects" in row and (row["run"] not in curves or row["step"] is None):
                lines.append(f"{model_label(row)}:{_describe_task([row])}")
        return lines


def _describe_change(checkpoints: list[Row]) -> str:
    """Say when the accuracy on repeats rose, and when the circuit was first confirmed."""
    threshold = f"{PHASE_CHANGE_ACCURACY:.0%}"
    step = phase_change_step(checkpoints)
    if step is not None:
        before = checkpoints[[row["step"] for row in checkpoints].index(step) - 1]
        change = f"reaches {threshold} at step {step}, from {before['accuracy']:.0%} at step {before['step']}"
    elif checkpoints[0]["accuracy"] >= PHASE_CHANGE_ACCURACY:
        change = f"has reached {threshold} already at the first checkpoint, step {checkpoints[0]['step']}"
    else:
        change = f"never reaches {threshold} in the checkpoints measured, up to step {checkpoints[-1]['step']}"
    confirmed = next((row["step"] for row in checkpoints if row["verdict"] == "confirmed"), None)
    circuit = (
        "No circuit is confirmed in them" if confirmed is None else f"A circuit is first confirmed at step {confirmed}"
    )
    return f"Accuracy on repeats {change}. {circuit}."


def _describe_task(rows: list[Row]) -> str:
    """Give the task's metric in the first and the last row, and its leading heads, after a space. Empty without one."""
    first, last = rows[0], rows[-1]
    if "effects" not in last:
        return ""
    values = f"goes from {first['metric']:z.2f} to" if len(rows) > 1 else "is"
    metric = f" The task's {last['metric_name']} {values} {last['metric']:z.2f}."
    if not any(row["does_task"] for row in rows):
        return f"{metric} It hardly differs between the clean and the corrupt prompts."
    return f"{metric} Its leading heads are {', '.join(leading_heads(rows))}."


def effects_by_head(row: Row) -> dict[str, Row]:
    """Return each head's `effect` on the task in one model, with its `low` and `high`. Empty without a task."""
    return {effect["head"]: effect for effect in row.get("effects", ())}


def leading_heads(rows: Iterable[Row]) -> tuple[str, ...]:
    """Return the heads whose effect on the task, of either sign, is largest in any of these rows, the largest first.

    So a head that leads for a while and is then replaced is among them.
    """
    peaks: dict[str, float] = defaultdict(float)
    for row in rows:
        for head, effect in effects_by_head(row).items():
            peaks[head] = max(peaks[head], abs(effect["effect"]))
    return tuple(sorted(peaks, key=lambda head: -peaks[head])[:N_LEADING_HEADS])


def model_label(row: dict[str, Any]) -> str:
    """Return the name of a row's model, as "MODEL" or "MODEL@REVISION"."""
    if row["revision"]:
        return f"{row['model']}@{row['revision']}"
    return row["model"]


def flag_same_weights(rows: list[dict[str, Any]]) -> None:
    """Set `same_weights_as` in each row without an error, and warn about each that repeats an earlier row's weights.

    Hubs have served one model under several revisions, which makes a curve over training steps look flat.
    """
    rows_by_weights = defaultdict(list)
    for row in rows:
        if "error" not in row:
            rows_by_weights[row["weights_sha256"]].append(row)
    for first, *duplicates in rows_by_weights.values():
        first["same_weights_as"] = None
        for row in duplicates:
            row["same_weights_as"] = model_label(first)
            warn(f"{model_label(row)} has the same weights as {model_label(first)}")


def warn_of_different_probes(rows: list[Row]) -> None:
    """Warn if the checkpoints of one run that predict repeats were tested on different ids or lengths.

    Each checkpoint is tested on what it can handle. One that predicts no repeat at all is near zero on any of them.
    """

    def probes(row: Row) -> tuple[str | None, int | None]:
        provenance = row["circuit"]["provenance"]
        return provenance.get("probe_tokens"), provenance.get("probe_context")

    predicting = [row for row in rows if "error" not in row and row["verdict"] != "absent"]
    for other, last in _differing_from_last(predicting, probes):
        warn(
            f"{model_label(other)} and {model_label(last)} were tested on different ids or lengths, which their notes "
            "give. For one curve, name those of the training: tokens= and context= (--tokens and --context)"
        )


def warn_of_different_tasks(rows: list[Row]) -> None:
    """Warn if the checkpoints of one run made different tokens of the task's text.

    After a digit or punctuation, each model is asked whether it expects a space before the answer.
    """
    with_task = [row for row in rows if "task_sha256" in row]
    for other, last in _differing_from_last(with_task, lambda row: row["task_sha256"]):
        warn(
            f"{model_label(other)} and {model_label(last)} tokenise the task differently, so their metrics "
            "cannot be compared: pass one Task for all, or type the answers' spaces and use --verbatim"
        )


def _differing_from_last(rows: list[Row], key: Callable[[Row], object]) -> Iterator[tuple[Row, Row]]:
    """For each run whose rows differ in `key`, yield the latest row that differs from its last row, and that row."""
    last_of_run = {row["run"]: row for row in rows if row["run"] is not None}
    for run, last in last_of_run.items():
        others = [row for row in rows if row["run"] == run and key(row) != key(last)]
        if others:
            yield others[-1], last
