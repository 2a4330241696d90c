"""A survey: the test for an induction circuit, run on many models or checkpoints.

The test is `confirm`. It makes causal checks on the usual shape of circuit, and if one fails, it searches the model's
edges for another shape.

1. Find the models: a folder of checkpoints stands for all of them, in the order of their steps.
2. Make a job for each model, which holds everything that decides its result.
3. Take the rows that an earlier survey stored for the same jobs.
4. Run the other jobs, in this process or on an executor's workers, and store each row as it arrives.
5. Drop a run's final model if it repeats a checkpoint, and warn about other models that have the same weights.

Only the calling process writes, so workers need no shared folder for results.
"""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, as_completed
from itertools import islice
from typing import Any

import torch

from circuits import progress
from circuits.errors import (
    CircuitsError,
    as_list,
    one_line,
    require,
    require_count,
    require_seed,
    warn,
)
from circuits.probe.engine.known_tokens import TokenIds
from circuits.probe.induction import confirm
from circuits.probe.model.loading.devices import parse_device, parse_device_map, parse_dtype
from circuits.probe.tasks.files.prompt_pairs import PairsLike
from circuits.probe.tasks.generated.repeated_sequences import MIN_CONTEXT, MIN_TOKENS
from circuits.probe.tasks.task import Task
from circuits.provenance import records_options
from circuits.results import versions
from circuits.store import disk
from circuits.studies.survey.entry_store import EntryStore
from circuits.studies.survey.find_checkpoints import SurveyedModel, find_models
from circuits.studies.survey.jobs import Job, make_job, run_job
from circuits.studies.survey.survey_table import (
    Survey,
    flag_same_weights,
    warn_of_different_probes,
    warn_of_different_tasks,
)
from circuits.studies.survey.task_effects import read_task
from circuits.studies.survey.text_pairs import TextPairs
from circuits.token_ranges import MAX_IDS, format_ranges

Row = dict[str, Any]  # One model's results, or only its "error".


@records_options
def run_survey(
    names: disk.PathLike | Iterable[disk.PathLike],
    folder: disk.PathLike | None = None,
    task: Task | PairsLike | TextPairs | None = None,
    *,
    metric: str | None = None,
    executor: Executor | None = None,
    seed: int = 0,
    n_sequences: int = confirm.SEQUENCES,
    tokens: TokenIds | None = None,
    context: int | None = None,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: str | None = None,
) -> Survey:
    """Score the heads of many models or checkpoints, and test each for an induction circuit as `confirm` does.

    Args:
        names: Hub names, folders or "toy", each as "MODEL" or "MODEL@REVISION". A repeated name counts once.
            The folder of a transformers `Trainer` stands for all its `checkpoint-N`, and for its final model. Such
            checkpoints, and revisions such as "step1000", are put in the order of their steps.
        folder: Where each model's result is stored as it arrives, so that the same call resumes. By default nothing
            is stored.
        task: A `Task`, or pairs of prompts as `Task.from_prompts` takes them, which each model then tokenises. Each
            model gets the task's metric, and each of its heads the effect that `patch_heads` gives it.
        metric: For the task: "logit_diff" (the default with wrong answers), "logprob" (without), "prob_diff" or
            "accuracy".
        executor: Any `concurrent.futures` executor, such as a Dask client's. By default the models run in this
            process, one after another.
        seed: The seed of the random sequences.
        n_sequences: How many repeated random sequences each model is tested on.
        tokens: The ids to draw random tokens from, such as `range(1, 64)`. By default, all that each model knows.
        context: The greatest length of a random sequence. By default each model's context, or less if it fails at that.
        device: The device for each model, as in `circuits.load`.
        dtype: The precision of each model, as in `circuits.load`.
        device_map: How to spread each model over devices, as in `circuits.load`.

    Returns:
        A `Survey`. Its `models` has a dict for each model, with its `step`, its `verdict`, its `accuracy` on repeats,
        its `induction_heads` and more, or with an `error`. `change_step` is the first step at which that accuracy
        has risen to 50%, and `leading_heads` are the heads with the largest effects on the task. With several
        training runs, `runs` has these two for each.

    Caveats:
        A model that fails raises no error: look for `error` in its row. It is tried again by the next call. A stored
        result is reused while the settings, and the sizes and times of the model's files or its commit, are the
        same. Workers need the same version of this package, and any model folders at the same paths. The change
        came at some time between `change_step` and the checkpoint before it. The folder of `circuits.train` is its
        final model alone: its subfolder "checkpoints" is all its checkpoints. A `Task` holds token ids, so it suits
        only models that share a tokenizer.

    Example:
        >>> import circuits
        >>> survey = circuits.run_survey(["toy"], "my-survey")
        >>> survey.models[0]["verdict"], survey.models[0]["induction_heads"]
        ('confirmed', ['L1H0'])
    """
    seed = require_seed(seed)
    n_sequences = require_count("the number of sequences", n_sequences, 4, 10_000)
    dtype_name = str(parse_dtype(dtype)).removeprefix("torch.")
    # Parsing refuses a bad device early. An executor's workers may have devices that this machine lacks.
    if executor is None:
        parse_device(device)
        if device_map is not None:
            parse_device_map(device_map)
    if device:
        device = str(device)  # It may be a `torch.device`, which JSON cannot hold.
    if context is not None:
        context = require_count("context", context, MIN_CONTEXT)
    probes = {"tokens": None if tokens is None else _as_ranges(tokens), "context": context}
    task = read_task(task, metric)
    surveyed = find_models(_distinct_names(names))
    options = {
        "seed": seed,
        "n_sequences": n_sequences,
        "dtype": dtype_name,
        "device": device,
        "device_map": device_map,
    }
    jobs = [make_job(model, task=task, metric=metric, **probes, **options) for model in surveyed]
    # What a row says of a model's place in the survey. It comes from the names, and never from a stored entry.
    places = [{"run": model.run, "step": model.step} for model in surveyed]
    store = None if folder is None else EntryStore(folder)

    rows = _read_stored_rows(jobs, store)
    pending = {index: job for index, job in enumerate(jobs) if index not in rows}
    with progress.step("Surveying", len(pending)) as advance:
        for index, worker_row in _run_jobs(pending, executor):
            rows[index] = _check_method(worker_row, jobs[index])
            if store is not None and _is_final(rows[index]):
                _store_or_warn(store, jobs[index], places[index] | rows[index])
            advance(1)

    models = [
        {"model": job.model, "revision": job.revision, **places[index]} | rows[index] | places[index]
        for index, job in enumerate(jobs)
    ]
    models = _without_repeated_final_models(models, surveyed)
    flag_same_weights(models)
    warn_of_different_probes(models)
    warn_of_different_tasks(models)
    provenance = {"seed": seed, "sequences": n_sequences, "dtype": dtype_name, "versions": versions()}
    return Survey(tuple(models), provenance | ({} if task is None else task.provenance))


def _without_repeated_final_models(rows: list[Row], surveyed: list[SurveyedModel]) -> list[Row]:
    """Drop the model at the top of a run's folder if one of the run's checkpoints has its step or its weights."""

    def repeats_a_checkpoint(final: Row) -> bool:
        checkpoints = [row for row in rows if row is not final and row["run"] == final["run"] and "error" not in row]
        weights = final.get("weights_sha256")
        return any(row["step"] == final["step"] or row["weights_sha256"] == weights for row in checkpoints)

    return [row for row, model in zip(rows, surveyed, strict=True) if not (model.is_top and repeats_a_checkpoint(row))]


def _distinct_names(names: Any) -> list[str]:
    """Return the names as strings, in order and without repeats. Loaded models are refused."""
    # A module can be iterable, and would otherwise be taken for a list of its layers.
    names = [names] if isinstance(names, torch.nn.Module) else as_list(names)
    for name in names:
        require(
            isinstance(name, str | os.PathLike),
            f"a survey takes names and folders, not a {type(name).__name__}: save the model, or call circuits.confirm",
        )
    require(names, "name at least one model")
    return list(dict.fromkeys(os.fspath(name) for name in names))


def _as_ranges(tokens: Any) -> str:
    """Return the user's ids in the form "1-63,70". Whether a model has them is seen only when it is loaded."""
    given = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    require(
        isinstance(given, Iterable) and not isinstance(given, str | bytes),
        "tokens must be a flat list of token ids, such as range(1, 64)",
    )
    ids = [require_count("a token id", token, low=0) for token in islice(given, MAX_IDS)]
    require(len(ids) < MAX_IDS, "tokens has more ids than any vocabulary")
    require(len(ids) >= MIN_TOKENS, f"a probe needs {MIN_TOKENS} ids; tokens has {len(ids)}")
    return format_ranges(ids)


def _read_stored_rows(jobs: list[Job], store: EntryStore | None) -> dict[int, Row]:
    """Return the rows that are stored already, by the index of their job."""
    if store is None:
        return {}
    rows = {index: store.read(job) for index, job in enumerate(jobs)}
    return {index: row for index, row in rows.items() if row is not None}


def _run_jobs(jobs: dict[int, Job], executor: Executor | None) -> Iterator[tuple[int, Row]]:
    """Yield each job's index and row as it finishes. If the caller stops early, jobs that wait are cancelled."""
    if executor is None:
        for index, job in jobs.items():
            yield index, run_job(job)
        return
    index_of_future = {executor.submit(run_job, job): index for index, job in jobs.items()}
    try:
        for future in as_completed(index_of_future):
            yield index_of_future[future], _row_of_future(future)
    finally:
        for future in index_of_future:
            future.cancel()


def _row_of_future(future: Future[Row]) -> Row:
    """Return a finished job's row, or an error row if its worker died or it was cancelled."""
    if future.cancelled():
        return {"error": "the worker failed: cancelled"}
    error = future.exception()
    if error is not None:
        return {"error": f"the worker failed: {one_line(error)}"}
    return future.result()


def _check_method(row: Row, job: Job) -> Row:
    """Return a worker's row without its "method", or an error row if that differs from the job's.

    "method" is a version number of the measuring code. The job has this process's number, and the row the worker's.
    """
    if "error" in row:
        return row
    if row.get("method") != job.method:
        return {"error": "the worker has another version of induction-circuits: install this one there"}
    return {key: value for key, value in row.items() if key != "method"}


def _is_final(row: Row) -> bool:
    """Return whether running the job again could give no more.

    It could after an error, and when `confirm` lacked the memory for its search for another shape of circuit.
    """
    return "error" not in row and not row["circuit"]["provenance"].get("search_missing")


def _store_or_warn(store: EntryStore, job: Job, row: Row) -> None:
    """Store a row. A failure, such as a full disk, must not end the survey."""
    try:
        store.write(job, row)
    except CircuitsError as error:
        warn(f"a result was not stored, and is only returned: {error}")
