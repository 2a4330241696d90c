"""One model of a survey: what decides its result, and the work that a worker does."""

import gc
import hashlib
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from circuits import loader
from circuits.errors import CircuitsError, one_line
from circuits.probe.induction import confirm
from circuits.probe.model.pytorch import weight_storage
from circuits.results import to_json_value
from circuits.store import hub, manifest

# Raised when a change of method makes stored results incomparable with new ones. They still open, but are not reused.
METHOD = 2
_ONE_MODEL = threading.Lock()  # A worker with many threads still holds one model.


@dataclass(frozen=True)
class Job:
    """Everything that decides a result. `files` notices a model, or an adapter's base, that has been replaced."""

    model: str
    revision: str | None
    location: str
    files: list[list[Any]]
    seed: int
    n_sequences: int
    dtype: str
    device: str | None
    device_map: str | None = None
    method: int = METHOD


def job_for(name: str, seed: int, n_sequences: int, dtype: str, device: str | None, device_map: str | None) -> Job:
    model, revision = manifest.split_revision(name)
    folder = Path(model).expanduser()
    location = str(folder.resolve()) if model != loader.TOY and folder.is_dir() else model
    return Job(
        model, revision, location, _stamps(location, revision), seed, n_sequences, dtype, device, device_map, METHOD
    )


def _stamps(location: str, revision: str | None) -> list[list[Any]]:
    """The size and time of each file that the model is made from, or a repository's commit."""
    if location == loader.TOY:
        return []
    try:
        if manifest.is_saved(location):
            return _file_stamps(manifest.locate(location, revision))
        base, adapters = hub.locate(location, revision).base_and_adapters()
    except CircuitsError:  # The worker will say why, unless it can reach what this process cannot.
        return []
    stamps: list[list[Any]] = []
    for source in dict.fromkeys([*adapters, base]):
        stamps += [[source.name, source.commit]] if source.commit else _file_stamps(source.folder)
    return stamps


def _file_stamps(folder: Path) -> list[list[Any]]:
    paths = (path for path in sorted(folder.glob("*")) if path.suffix in (".json", ".safetensors", ".bin", ".model"))
    return [[path.name, path.stat().st_size, path.stat().st_mtime_ns] for path in paths if path.is_file()]


def examine(job: Job) -> dict[str, Any]:
    """One model's row, or its `error`. The row's `method` is that of the process which made it."""
    with _ONE_MODEL:
        try:
            return _probe(job) | {"method": METHOD}
        except CircuitsError as error:
            return {"error": str(error)}
        except Exception as error:  # One model's failure must not cost the others' results. It is named for what it is.
            return {"error": f"{type(error).__name__}: {one_line(error)}"}
        finally:
            gc.collect()  # A bridge is full of cycles, and would otherwise stay until well into the next model.


def _probe(job: Job) -> dict[str, Any]:
    model = loader.load(
        job.location, revision=job.revision, device=job.device, dtype=job.dtype, device_map=job.device_map
    )
    found = confirm.confirm(model, seed=job.seed, n_sequences=job.n_sequences)
    digest = hashlib.sha256()
    for parameter in weight_storage.each_weight(model):
        digest.update(parameter.cpu().flatten().view(torch.uint8).numpy().data)
    behaviour = found.checks[0]
    return to_json_value(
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
