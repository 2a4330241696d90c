"""One model of a survey: what decides its result, and the work that a worker does."""

import gc
import hashlib
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from circuits import models
from circuits.errors import CircuitsError, one_line
from circuits.probe.induction import verdict
from circuits.probe.model import storing
from circuits.results import plain
from circuits.store import manifest

# Raised when a change of method makes stored results incomparable with new ones. They still open, but are not reused.
METHOD = 1
_ONE_MODEL = threading.Lock()  # A worker with many threads still holds one model.


@dataclass(frozen=True)
class Job:
    """Everything that decides a result. `files` notices a local model that has been replaced."""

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
    location, stamps, folder = model, [], Path(model).expanduser()
    if model != models.TOY and folder.is_dir():
        location = str(folder.resolve())
        inside = folder / manifest.CHECKPOINTS / revision if revision else folder
        own = (path for path in sorted(inside.glob("*")) if path.suffix in (".json", ".safetensors", ".bin", ".model"))
        stamps = [[path.name, path.stat().st_size, path.stat().st_mtime_ns] for path in own if path.is_file()]
    return Job(model, revision, location, stamps, seed, n_sequences, dtype, device, device_map)


def examine(job: Job) -> dict[str, Any]:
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


def _probe(job: Job) -> dict[str, Any]:
    model = models.load(
        job.location, revision=job.revision, device=job.device, dtype=job.dtype, device_map=job.device_map
    )
    found = verdict.confirm(model, seed=job.seed, n_sequences=job.n_sequences)
    digest = hashlib.sha256()
    for parameter in storing.each_weight(model):
        digest.update(parameter.cpu().flatten().view(torch.uint8).numpy().data)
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
