"""The probe over many models or checkpoints, on any executor.

A worker gets a name and returns plain data. Only the caller writes, so workers need no shared folder for results.
"""

import gc
import hashlib
import json
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from circuits import models, progress
from circuits.errors import CircuitsError, CircuitsWarning, one_line, require, require_count, require_seed
from circuits.probe.induction import verdict
from circuits.probe.model.loading import choose_device, choose_dtype
from circuits.results import Result, plain, versions
from circuits.store import files, manifest

FORMAT, VERSION = "induction-circuits/survey-entry", 1
# Raised when a change of method makes stored results incomparable with new ones. They still open, but are not reused.
METHOD = 1
_COLUMNS = (
    *("model", "revision", "verdict", "route", "accuracy", "accuracy_low", "accuracy_high"),
    *("induction", "previous_token", "induction_heads", "same_weights_as", "error"),
)
_ONE_MODEL = threading.Lock()  # A worker with many threads still holds one model.


@dataclass(frozen=True)
class _Job:
    """Everything that decides a result. `files` notices a local model that has been replaced."""

    model: str
    revision: str | None
    location: str
    files: list[list[Any]]
    seed: int
    n_sequences: int
    dtype: str
    device: str | None
    method: int = METHOD

    @property
    def file_name(self) -> str:
        settings = {key: value for key, value in asdict(self).items() if key != "model"}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
        readable = re.sub(r"[^A-Za-z0-9]+", "-", f"{Path(self.location).name} {self.revision or ''}").strip("-")
        return f"{readable[-80:]}-{digest}.json"


@dataclass(frozen=True, eq=False, repr=False)
class Survey(Result):
    """A row per model, with its `verdict` or its `error`. `heads` and `circuit` are those commands' whole results."""

    models: tuple[dict[str, Any], ...]
    provenance: dict[str, Any]

    def _rows(self) -> list[dict[str, Any]]:
        rows = [{column: row.get(column) for column in _COLUMNS} for row in self.models]
        return [{**row, "induction_heads": " ".join(row["induction_heads"] or ())} for row in rows]

    def _summary(self) -> str:
        return "\n".join(
            f"{label(row)}: {row['error']}"
            if "error" in row
            else f"{label(row)}: {row['verdict']}, accuracy {row['accuracy']:.0%}"
            for row in self.models
        )


def label(row: dict[str, Any]) -> str:
    return row["model"] + (f"@{row['revision']}" if row["revision"] else "")


def run_survey(
    names: Iterable[files.PathLike],
    folder: files.PathLike | None = None,
    *,
    executor: Executor | None = None,
    seed: int = 0,
    n_sequences: int = verdict.SEQUENCES,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
) -> Survey:
    """Scores and verdict for each `MODEL` or `MODEL@REVISION`, in this process or on `executor`.

    With `folder`, each result is stored as it arrives, and the same call resumes. A model that fails gets
    an error row, and is tried again next time.
    """
    require_seed(seed)
    require_count("the number of sequences", n_sequences, 4, 10_000)
    precision = str(choose_dtype(dtype)).removeprefix("torch.")
    if executor is None:  # Workers may have devices that this machine has not.
        choose_device(device)
    distinct = dict.fromkeys(map(str, [names] if isinstance(names, str | Path) else names))
    require(distinct, "name at least one model")
    jobs = [_job(name, seed, n_sequences, precision, device) for name in distinct]
    store = None if folder is None else files.make_folder(Path(folder) / "results")

    rows = {index: row for index, job in enumerate(jobs) if store and (row := _stored(store / job.file_name))}
    waiting = {index: job for index, job in enumerate(jobs) if index not in rows}
    with progress.step("Surveying", len(waiting)) as advance:
        for index, row in _finished(waiting, executor):
            rows[index] = row
            if store and "error" not in row:
                entry = {"format": FORMAT, "version": VERSION, "settings": asdict(jobs[index]), "result": row}
                files.write_json(store / jobs[index].file_name, entry)
            advance(1)

    ordered = [{"model": job.model, "revision": job.revision, **rows[index]} for index, job in enumerate(jobs)]
    _flag_same_weights(ordered)
    return Survey(tuple(ordered), {"seed": seed, "sequences": n_sequences, "dtype": precision, "versions": versions()})


def _job(name: str, seed: int, n_sequences: int, dtype: str, device: str | None) -> _Job:
    model, at, revision = name.rpartition("@")
    if not at or Path(name).is_dir():
        model, revision = name, ""
    require(model and (revision or model == name), f"{name!r} is not of the form MODEL or MODEL@REVISION")
    location, stamps, folder = model, [], Path(model).expanduser()
    if model != models.TOY and folder.is_dir():
        location = str(folder.resolve())
        inside = folder / manifest.CHECKPOINTS / revision if revision else folder
        own = (path for path in sorted(inside.glob("*")) if path.suffix in (".json", ".safetensors", ".bin", ".model"))
        stamps = [[path.name, path.stat().st_size, path.stat().st_mtime_ns] for path in own if path.is_file()]
    return _Job(model, revision or None, location, stamps, seed, n_sequences, dtype, device)


def _stored(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    entry = files.read_stored(path, FORMAT, VERSION)
    require(isinstance(entry.get("result"), dict), f"{path} holds no result: delete it to measure that model again")
    return entry["result"]


def _finished(jobs: dict[int, _Job], executor: Executor | None) -> Iterator[tuple[int, dict[str, Any]]]:
    if executor is None:
        yield from ((index, _examine(job)) for index, job in jobs.items())
        return
    futures = {executor.submit(_examine, job): index for index, job in jobs.items()}
    try:
        for future in as_completed(futures):
            error = CircuitsError("cancelled") if future.cancelled() else future.exception()
            yield futures[future], {"error": f"the worker failed: {one_line(error)}"} if error else future.result()
    finally:
        for future in futures:
            future.cancel()


def _examine(job: _Job) -> dict[str, Any]:
    with _ONE_MODEL:
        try:
            return _probe(job)
        except Exception as error:
            return {
                "error": str(error)
                if isinstance(error, CircuitsError)
                else f"{type(error).__name__}: {one_line(error)}"
            }
        finally:
            gc.collect()  # A bridge is full of cycles, and would otherwise stay until well into the next model.


def _probe(job: _Job) -> dict[str, Any]:
    model = models.load(job.location, revision=job.revision, device=job.device, dtype=job.dtype)
    found = verdict.confirm(model, seed=job.seed, n_sequences=job.n_sequences)
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
    behaviour = found.checks[0]
    return plain(
        {
            "verdict": found.verdict,
            "route": found.route,
            "accuracy": behaviour.value,
            "accuracy_low": behaviour.low,
            "accuracy_high": behaviour.high,
            **{score: np.fmax.reduce(found.scores[score], axis=None) for score in ("induction", "previous_token")},
            "induction_heads": found.induction_heads,
            "weights_sha256": digest.hexdigest(),
            "heads": found.scores._rows(),
            "circuit": found,
        }
    )


def _flag_same_weights(rows: list[dict[str, Any]]) -> None:
    """Hubs have served one model under several revisions, which makes a curve look flat."""
    alike = defaultdict(list)
    for row in rows:
        if "error" not in row:
            alike[row["weights_sha256"]].append(row)
    for first, *others in alike.values():
        first["same_weights_as"] = None
        for row in others:
            row["same_weights_as"] = label(first)
            warnings.warn(f"{label(row)} has the same weights as {label(first)}", CircuitsWarning, stacklevel=3)
