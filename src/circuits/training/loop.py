"""The training loop, which measures the model as it goes (after Olsson et al. 2022)."""

import shutil
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from circuits import progress, torch_modes
from circuits.errors import CircuitsError, CircuitsWarning, require_count, require_seed
from circuits.probe.attention import head_kinds
from circuits.probe.attention.head_scores import score_on_repeats
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.running.access import open_model
from circuits.results import Result, to_json_value, versions
from circuits.store import disk, folder_swap, manifest, outputs, saved_models
from circuits.store.manifest import Sizes
from circuits.store.native_model import blank
from circuits.training import data

FORMAT, VERSION = "induction-circuits/training", 1
_HISTORY_BYTES = 20_000  # For each head.
STEPS, WIDTH, BATCH, LEARNING_RATE, WEIGHT_DECAY = 800, 64, 32, 3e-3, 0.01
RECORDS, CHECKPOINTS, HELD_OUT = 40, 10, 128
CHANGED = 0.5  # The step of the change is the first recorded one with this accuracy.


@dataclass(frozen=True, eq=False, repr=False)
class TrainingRun(Result):
    """`history` has a row per recorded step. Its `induction` and `previous_token` are the best head's scores."""

    history: tuple[dict[str, Any], ...]
    change_step: int | None
    interrupted: bool
    folder: str
    checkpoints: tuple[str, ...]
    provenance: dict[str, Any]

    def _rows(self) -> list[dict[str, Any]]:
        return [{key: value for key, value in row.items() if key != "heads"} for row in self.history]

    def _summary(self) -> str:
        last = self.history[-1]
        change = (
            f"passed {CHANGED:.0%} at step {self.change_step}" if self.change_step else f"never passed {CHANGED:.0%}"
        )
        return (
            f"{'Interrupted after' if self.interrupted else 'Trained for'} {last['step']} steps "
            f"and saved in {self.folder}. "
            f"Accuracy on repeats {change} and is {last['accuracy']:.0%}; "
            f"the best induction score is {last['induction']:.2f}."
        )


@torch_modes.default_modes()
def train(
    folder: disk.PathLike,
    *,
    steps: int = STEPS,
    layers: int = 2,
    heads: int = 1,
    period: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> TrainingRun:
    """Trains on the CPU, and saves the model, its checkpoints and its history in `folder`.

    `layers=1` does not learn induction at this size, and a fixed `period` learns a positional shortcut.
    Ctrl-C ends training early: what there is gets saved, and the result says `interrupted`.
    """
    seed = require_seed(seed)
    steps = require_count("steps", steps, 1, 10**7)
    layers = require_count("layers", layers, 1, 16)
    heads = require_count("heads", heads, 1, 16)
    if period is not None:
        period = require_count("period", period, 2, data.PASSAGE[1])
    path = saved_models.claim(folder, overwrite)
    disk.check_writable(path / saved_models.HISTORY)
    outputs.require_replaceable(path / saved_models.HISTORY, outputs.TRAINING_HISTORY, overwrite)
    sizes = Sizes(layers, heads, WIDTH, WIDTH // heads, data.VOCABULARY, data.CONTEXT)
    model, rng = _initial(sizes, str(folder), seed), np.random.default_rng(seed)
    held_out = data.batch(rng, HELD_OUT, period)
    optimiser = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    history, snapshots, step, interrupted = [_measure(model, 0, seed, *held_out)], {0: _snapshot(model)}, 0, False
    copies = 3 + steps // max(1, steps // CHECKPOINTS)
    room = copies * (4 * sum(map(torch.numel, model.parameters())) + 16_384) + _HISTORY_BYTES * (1 + layers * heads)
    try:
        with folder_swap.reserving(path, room), progress.step("Training", steps) as advance, torch.enable_grad():
            while step < steps:
                tokens, _ = data.batch(rng, BATCH, period)
                optimiser.zero_grad()
                _losses(model(tokens), tokens).mean().backward()
                optimiser.step()
                step += 1
                if step % max(1, steps // RECORDS) == 0:
                    history.append(_measure(model, step, seed, *held_out))
                if step % max(1, steps // CHECKPOINTS) == 0:
                    snapshots[step] = _snapshot(model)
                advance(1)
    except KeyboardInterrupt:
        interrupted = True

    with _uninterrupted():
        if history[-1]["step"] != step:
            history.append(_measure(model, step, seed, *held_out))
        snapshots[step] = _snapshot(model)

        change = next((row["step"] for row in history if row["accuracy"] >= CHANGED), None)
        settings = {"steps": steps, "layers": layers, "heads": heads, "period": period, "seed": seed}
        names = tuple(f"step{saved}" for saved in snapshots)
        run = TrainingRun(tuple(history), change, interrupted, str(folder), names, {**settings, "versions": versions()})
        return _store(path, model, sizes, dict(zip(names, snapshots.values(), strict=True)), run)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not cut short the saving that the first one asked for."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _initial(sizes: Sizes, name: str, seed: int) -> TransformerBridge:
    """Embeddings of unit variance, and matrices that keep it. With the usual 0.02 the change comes much later."""
    model, generator = blank(sizes, name), torch.Generator().manual_seed(seed)
    matrices = [getattr(block.attn, f"W_{kind}") for block in model.blocks for kind in "QKVO"]
    with torch.no_grad():
        for weight in (model.W_E, model.W_pos):
            weight.copy_(torch.randn(weight.shape, generator=generator))
        for weight in (*matrices, model.W_U):
            weight.copy_(torch.randn(weight.shape, generator=generator) / (3 * sizes.d_model) ** 0.5)
    return model


def _losses(logits: Float[Tensor, "batch pos vocab"], tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos-1"]:
    return -logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]


def _measure(
    model: TransformerBridge,
    step: int,
    seed: int,
    tokens: Int[Tensor, "batch pos"],
    predictable: Bool[Tensor, "batch pos-1"],
) -> dict[str, Any]:
    with open_model(model) as adapter, progress.hidden():
        logits, scores = model(tokens), score_on_repeats(Vocabulary(adapter), seed)
    losses, hits = _losses(logits, tokens), logits[:, :-1].argmax(-1) == tokens[:, 1:]
    return {
        "step": step,
        "loss": losses.mean().item(),
        "accuracy": hits[predictable].float().mean().item(),
        "induction": float(scores["induction"].max()),
        "previous_token": float(scores["previous_token"].max()),
        "in_context": (losses[:, data.LATE].mean() - losses[:, data.EARLY].mean()).item(),
        "heads": {row["head"]: {score: row[score] for score in head_kinds.scored()} for row in scores._rows()},
    }


def _snapshot(model: TransformerBridge) -> list[Tensor]:
    return [parameter.detach().clone() for parameter in model.parameters()]


def _store(
    folder: Path, model: TransformerBridge, sizes: Sizes, snapshots: dict[str, list[Tensor]], run: TrainingRun
) -> TrainingRun:
    """Only now is an older run replaced, and as a whole. Checkpoints that find no room are left out."""

    def write_history() -> None:
        disk.write_json(draft / saved_models.HISTORY, {"format": FORMAT, "version": VERSION, **to_json_value(run)})

    with folder_swap.replacing(folder, saved_models.files_of_old_run(folder)) as draft:
        saved_models.write(model, sizes, draft)
        write_history()
        for index, (name, snapshot) in enumerate(snapshots.items()):
            for parameter, value in zip(model.parameters(), snapshot, strict=True):
                parameter.detach().copy_(value)
            try:
                saved_models.write(model, sizes, disk.make_folder(draft / manifest.CHECKPOINTS / name))
            except CircuitsError as error:
                shutil.rmtree(draft / manifest.CHECKPOINTS / name, ignore_errors=True)
                warnings.warn(f"the checkpoints from {name} on are lost: {error}", CircuitsWarning, stacklevel=4)
                run = replace(run, checkpoints=run.checkpoints[:index])
                with suppress(CircuitsError):
                    write_history()
                break
    return run
