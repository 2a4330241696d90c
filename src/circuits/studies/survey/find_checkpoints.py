"""Turn the names that a survey is given into its models, each with its training run and its step.

A *run* is the checkpoints of one training: the subfolders of one folder, or the revisions of one model.

| name                              | stands for                                                     |
| --------------------------------- | -------------------------------------------------------------- |
| `out`, which has `checkpoint-500` | all those subfolders, and then any model at the top of `out`   |
| `out/checkpoint-500`              | step 500 of the run `out`                                      |
| `pythia@step1000`                 | step 1000 of the run `pythia`                                  |
| anything else                     | one model, which belongs to no run                             |

No weights are read here. A checkpoint that is incomplete is listed like any other, and fails when it is loaded.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from circuits import loader
from circuits.errors import CircuitsError
from circuits.probe.model.loading.find_tokenizer import TOKENIZER_FILES
from circuits.probe.model.pytorch import lora
from circuits.store import disk, hub, manifest

# "checkpoint-500" or "step80". A `Trainer` may write to "tmp-checkpoint-500" first, which does not match as a whole.
_STEP_IN_NAME = re.compile(r"(?:checkpoint|step)[-_]?([0-9]{1,15})")
_TRAINER_STATE = "trainer_state.json"
_MAX_STATE_MB = 500  # The state holds the whole log of the training.


@dataclass(frozen=True)
class SurveyedModel:
    """One model of a survey.

    Attributes:
        model: Its name or folder, without the revision.
        revision: The revision that was named, if any.
        run: The folder or the name of the training run that it is from, if that is known.
        step: The number of steps for which it was trained, if that is known.
        tokenizer: The folder with its tokenizer, if that was saved only at the top of the run.
        is_top: Whether it is the model at the top of a run's folder, which often repeats a checkpoint.
    """

    model: str
    revision: str | None = None
    run: str | None = None
    step: int | None = None
    tokenizer: str | None = None
    is_top: bool = False


def find_models(names: Iterable[str]) -> list[SurveyedModel]:
    """Return the models that the names stand for. A run's come together, by step, where the run is first named."""
    groups: dict[object, dict[object, SurveyedModel]] = defaultdict(dict)
    for name in names:
        for found in _models_of_name(name):
            if found.run is None:
                groups[name, None][name] = found
            else:  # "out" and "./out" are one run, and a checkpoint of it counts once.
                groups[_location(found.run)].setdefault((_location(found.model), found.revision), found)
    models = []
    for group in groups.values():
        members = list(group.values())
        models += [replace(member, run=members[0].run) for member in sorted(members, key=_place_in_run)]
    return models


def _place_in_run(model: SurveyedModel) -> tuple[float, bool]:
    return math.inf if model.step is None else model.step, model.is_top


def _location(name: str) -> str:
    """Return the absolute path of a folder, or any other name as it is."""
    path = os.path.expanduser(name)
    return os.path.realpath(path) if os.path.isdir(path) else name


def _models_of_name(name: str) -> list[SurveyedModel]:
    model, revision = manifest.split_revision(name)
    if revision is not None:
        match = _STEP_IN_NAME.search(revision)
        if match is None:
            return [SurveyedModel(model, revision)]
        # Steps may start again in each stage of a training, as in "stage2-step1000", so each stage is a run.
        stage = revision[: match.start()].rstrip("-_/")
        return [SurveyedModel(model, revision, run=f"{model}@{stage}" if stage else model, step=int(match[1]))]
    folder = Path(os.path.expanduser(model))
    if model == loader.TOY or not os.path.isdir(folder):
        return [SurveyedModel(model)]

    checkpoints = [_checkpoint(os.path.join(model, child)) for child in _checkpoint_names(folder)]
    if checkpoints and _has_weights(folder):
        final = SurveyedModel(model, run=checkpoints[0].run, step=_step_of_final_model(folder), is_top=True)
        return [*checkpoints, final]
    if checkpoints:
        return checkpoints
    if _STEP_IN_NAME.fullmatch(folder.name):
        return [_checkpoint(model)]
    return [SurveyedModel(model, step=_step_of_final_model(folder))]


def _checkpoint_names(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*") if _STEP_IN_NAME.fullmatch(path.name) and os.path.isdir(path))


def _checkpoint(name: str) -> SurveyedModel:
    """Describe a folder whose name holds its step."""
    match = _STEP_IN_NAME.fullmatch(Path(name).name)
    assert match is not None
    run = Path(name).parent
    if run.name == manifest.CHECKPOINTS:  # As in "run/checkpoints/step80".
        run = run.parent
    if run.name in ("", ".."):  # A figure could not name it.
        run = run.resolve()
    top = _location(str(run))
    borrows_tokenizer = (
        _has_weights(Path(_location(name))) and not _has_tokenizer(_location(name)) and _has_tokenizer(top)
    )
    return SurveyedModel(name, run=str(run), step=int(match[1]), tokenizer=top if borrows_tokenizer else None)


def _has_weights(folder: Path) -> bool:
    """Return whether a folder has the weights of a transformers model or of an adapter."""
    return any(os.path.isfile(folder / file) for file in (*hub.WEIGHTS, *lora.WEIGHT_FILES))


def _has_tokenizer(folder: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, file)) for file in TOKENIZER_FILES)


def _step_of_final_model(folder: Path) -> int | None:
    """Return the step in the `trainer_state.json` beside a model, or None if that does not tell the model's step."""
    try:
        state = disk.read_json(folder / _TRAINER_STATE, _MAX_STATE_MB)
    except CircuitsError:
        return None
    step = state.get("global_step")
    # With `load_best_model_at_end`, the model that is saved last is the best checkpoint's. If that checkpoint is still
    # there, the survey will see whether the weights are the same. If it is gone, nothing tells.
    best = Path(str(state.get("best_model_checkpoint") or "")).name
    if best and best != f"checkpoint-{step}" and not os.path.isdir(folder / best):
        return None
    return step if type(step) is int and step >= 0 else None
