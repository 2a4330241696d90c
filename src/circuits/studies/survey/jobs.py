"""One job of a survey: loading one model, and testing it for an induction circuit with `confirm`.

If the survey has a task, the job also measures that.

A `Job` and the row that it gives are both plain data, so a job can run in another process or on another machine.
"""

import gc
import hashlib
import threading
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformer_lens.model_bridge import TransformerBridge

from circuits import loader
from circuits.errors import CircuitsError, one_line
from circuits.probe.induction import confirm
from circuits.probe.model.loading.find_tokenizer import TOKENIZER_FILES
from circuits.probe.model.pytorch import weight_storage
from circuits.probe.tasks.task import Task
from circuits.results import to_json_value
from circuits.store import hub, manifest
from circuits.studies.survey.find_checkpoints import SurveyedModel
from circuits.studies.survey.task_effects import measure_task
from circuits.studies.survey.text_pairs import TextPairs
from circuits.token_ranges import parse_ranges

# The version of the method of measurement. Increase it when a change makes stored results incomparable with new ones.
# They then still open, but are not reused.
METHOD = 3

_MODEL_FILE_SUFFIXES = (".json", ".safetensors", ".bin", ".model")  # Configs, weights and tokenizers.
_ONE_MODEL_AT_A_TIME = threading.Lock()  # This bounds a worker's memory, however many threads it has.


@dataclass(frozen=True)
class Job:
    """Everything that decides one model's result.

    Attributes:
        model: The model's name as the user gave it, without the revision.
        location: The absolute path of its folder, or else its name.
        files: `[name, size, time of change]` for each local file of the model, or `[repository, commit]` on the hub.
            This changes when the model, or the base model of a peft adapter, is replaced.
        method: The version number `METHOD`, as the process that made the job has it.
        tokens: The ids that the user gave for the probes, in the form "1-63,70".
        task: The user's task, if there is one, and `metric` the name of its metric.

    The other fields are arguments of `circuits.load` and `circuits.confirm`.
    """

    model: str
    revision: str | None
    location: str
    files: list[list[Any]]
    seed: int
    n_sequences: int
    dtype: str
    device: str | None
    device_map: str | None
    method: int
    tokens: str | None
    context: int | None
    tokenizer: str | None
    task: Task | TextPairs | None
    metric: str | None

    def settings(self) -> dict[str, Any]:
        """Return the fields as JSON values. The task is given by its hashes."""
        settings = {field.name: getattr(self, field.name) for field in fields(self)}
        return settings | {"task": None if self.task is None else self.task.provenance}


def make_job(surveyed: SurveyedModel, **options: Any) -> Job:
    """Return the job for one model. `options` are the fields that all jobs of the survey share."""
    folder = Path(surveyed.model).expanduser()
    is_folder = surveyed.model != loader.TOY and folder.is_dir()
    location = str(folder.resolve()) if is_folder else surveyed.model
    files = _fingerprint_model(location, surveyed.revision)
    if surveyed.tokenizer:  # Only its own files: the final model is saved beside them later.
        files += [file for file in _fingerprint_folder(Path(surveyed.tokenizer)) if file[0] in TOKENIZER_FILES]
    return Job(
        model=surveyed.model,
        revision=surveyed.revision,
        location=location,
        files=files,
        tokenizer=surveyed.tokenizer,
        method=METHOD,
        **options,
    )


def _fingerprint_model(location: str, revision: str | None) -> list[list[Any]]:
    """Return a job's `files`, without reading any weights. They are empty for a model that cannot be found."""
    if location == loader.TOY:
        return []
    try:
        if manifest.holds_saved_model(location):  # A hand-built or trained model that this package saved.
            return _fingerprint_folder(manifest.locate(location, revision))
        # The adapters are peft's, such as LoRAs. An ordinary model has none, and is its own base.
        base, adapters = hub.locate(location, revision).base_and_adapters()
    except CircuitsError:  # The worker will report why, unless it can reach what this process cannot.
        return []
    fingerprint: list[list[Any]] = []
    for source in dict.fromkeys([*adapters, base]):  # A folder that holds an adapter and its base counts once.
        if source.commit:
            fingerprint.append([source.name, source.commit])
        else:
            fingerprint += _fingerprint_folder(source.folder)
    return fingerprint


def _fingerprint_folder(folder: Path) -> list[list[Any]]:
    """Return the name, size and time of change of each of a model's files."""
    fingerprint = []
    for path in sorted(folder.glob("*")):
        if path.suffix in _MODEL_FILE_SUFFIXES and path.is_file():
            status = path.stat()
            fingerprint.append([path.name, status.st_size, status.st_mtime_ns])
    return fingerprint


def run_job(job: Job) -> dict[str, Any]:
    """Return the model's row of the survey, or `{"error": message}` if anything fails.

    The row also has the `METHOD` of the process that ran the job, so that the caller can notice a mismatch.
    """
    with _ONE_MODEL_AT_A_TIME:
        try:
            return _measure_model(job) | {"method": METHOD}
        except CircuitsError as error:
            return {"error": str(error)}
        except Exception as error:  # One model's unexpected failure must not cost the results of the others.
            return {"error": f"{type(error).__name__}: {one_line(error)}"}
        finally:
            gc.collect()  # A bridge has reference cycles, and would otherwise stay in memory beside the next model.


def _measure_model(job: Job) -> dict[str, Any]:
    """Load the model, run `confirm` on it, and return its row as JSON values."""
    model = loader.load(
        job.location,
        revision=job.revision,
        device=job.device,
        dtype=job.dtype,
        device_map=job.device_map,
        tokenizer=job.tokenizer,
    )
    # First, since a task that does not fit the model fails at once.
    task_keys = {} if job.task is None else measure_task(model, job.task, job.metric)
    tokens = None if job.tokens is None else parse_ranges(job.tokens)
    verdict = confirm.confirm(model, seed=job.seed, n_sequences=job.n_sequences, tokens=tokens, context=job.context)
    accuracy = verdict.checks[0]  # The first check measures how well the model predicts a repeated sequence.
    return to_json_value(
        {
            "verdict": verdict.verdict,
            "route": verdict.route,
            "accuracy": accuracy.value,
            "accuracy_low": accuracy.low,
            "accuracy_high": accuracy.high,
            # The highest score of any head, for each pattern. `fmax` skips the NaN of heads that have none.
            "induction": np.fmax.reduce(verdict.scores["induction"], axis=None),
            "previous_token": np.fmax.reduce(verdict.scores["previous_token"], axis=None),
            "induction_heads": verdict.induction_heads,
            "weights_sha256": _hash_weights(model),
            "heads": verdict.scores._rows(),
            "circuit": verdict,  # The whole result of `confirm`.
            **task_keys,
        }
    )


def _hash_weights(model: TransformerBridge) -> str:
    """Return the SHA-256 of the bytes of all the model's weights."""
    digest = hashlib.sha256()
    for weight in weight_storage.iterate_weights(model):
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
