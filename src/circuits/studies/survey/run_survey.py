"""The probe over many models or checkpoints, on any executor.

A worker gets a name and returns plain data. Only the caller writes, so workers need no shared folder for results.
"""

import os
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, as_completed
from typing import Any

import torch

from circuits import progress
from circuits.errors import CircuitsError, CircuitsWarning, as_list, one_line, require, require_count, require_seed
from circuits.probe.induction import confirm
from circuits.probe.model.loading.devices import choose_device, choose_device_map, choose_dtype
from circuits.provenance import records_options
from circuits.results import versions
from circuits.store import disk
from circuits.studies.survey.entry_store import Store
from circuits.studies.survey.jobs import Job, examine, job_for
from circuits.studies.survey.survey_table import Survey, flag_same_weights


@records_options
def run_survey(
    names: Iterable[disk.PathLike],
    folder: disk.PathLike | None = None,
    *,
    executor: Executor | None = None,
    seed: int = 0,
    n_sequences: int = confirm.SEQUENCES,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: str | None = None,
) -> Survey:
    """Scores and verdict for each `MODEL` or `MODEL@REVISION`, in this process or on `executor`.

    With `folder`, each result is stored as it arrives, and the same call resumes. A model that fails gets
    an error row, and is tried again next time.
    """
    seed = require_seed(seed)
    n_sequences = require_count("the number of sequences", n_sequences, 4, 10_000)
    precision = str(choose_dtype(dtype)).removeprefix("torch.")
    if executor is None:  # Workers may have devices that this machine has not.
        choose_device(device)
        if device_map is not None:
            choose_device_map(device_map)
    given: list[Any] = [names] if isinstance(names, torch.nn.Module) else as_list(names)
    for name in given:
        require(
            isinstance(name, str | os.PathLike),
            f"a survey takes names and folders, not a {type(name).__name__}: save the model, or call circuits.confirm",
        )
    distinct = dict.fromkeys(map(os.fspath, given))
    require(distinct, "name at least one model")
    jobs = [job_for(name, seed, n_sequences, precision, device and str(device), device_map) for name in distinct]
    store = None if folder is None else Store(folder)

    rows = {index: row for index, job in enumerate(jobs) if store and (row := store.read(job))}
    waiting = {index: job for index, job in enumerate(jobs) if index not in rows}
    with progress.step("Surveying", len(waiting)) as advance:
        for index, row in _finished(waiting, executor):
            if "error" not in row and row.pop("method", None) != jobs[index].method:
                row = {"error": "the worker has another version of induction-circuits: install this one there"}
            rows[index] = row
            if store and _is_final(row):
                try:
                    store.write(jobs[index], row)
                except CircuitsError as error:
                    warnings.warn(
                        f"a result was not stored, and is only returned: {error}", CircuitsWarning, stacklevel=3
                    )
            advance(1)

    ordered = [{"model": job.model, "revision": job.revision, **rows[index]} for index, job in enumerate(jobs)]
    flag_same_weights(ordered)
    return Survey(tuple(ordered), {"seed": seed, "sequences": n_sequences, "dtype": precision, "versions": versions()})


def _is_final(row: dict[str, Any]) -> bool:
    """Whether another try could give no more. A failure, or a verdict that lacks its search, is tried again."""
    return "error" not in row and not row["circuit"]["provenance"].get("search_missing")


def _finished(jobs: dict[int, Job], executor: Executor | None) -> Iterator[tuple[int, dict[str, Any]]]:
    if executor is None:
        yield from ((index, examine(job)) for index, job in jobs.items())
        return
    futures = {executor.submit(examine, job): index for index, job in jobs.items()}
    try:
        for future in as_completed(futures):
            error = CircuitsError("cancelled") if future.cancelled() else future.exception()
            yield futures[future], {"error": f"the worker failed: {one_line(error)}"} if error else future.result()
    finally:
        for future in futures:
            future.cancel()
