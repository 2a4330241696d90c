"""Training a small attention-only transformer, to watch an induction circuit form.

This is a small version of the experiment in Olsson et al. 2022, "In-context Learning and Induction Heads".

1. Check that the folder can take the run.
2. Train with AdamW on synthetic sequences in which spans of tokens repeat.
3. At regular steps, measure the model and its heads, and keep a copy of its weights in memory as a checkpoint.
4. At the end, or after Ctrl-C, write the model, the history of measurements and the checkpoints together.
"""

import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from circuits import progress, torch_modes
from circuits.errors import CircuitsError, require_count, require_seed, warn
from circuits.probe.induction.phase_change import PHASE_CHANGE_ACCURACY, phase_change_step
from circuits.results import Result, to_json_value, versions
from circuits.store import disk, folder_swap, formats, manifest, native_model, outputs, saved_models
from circuits.store.manifest import Sizes
from circuits.training import data
from circuits.training.evaluation import evaluate, next_token_losses

STEPS = 800  # The default. The circuit forms between steps 200 and 300, and then sharpens.
D_MODEL = 64  # The width of the residual stream, which is divided among the heads.
BATCH_SIZE = 32  # Sequences in a step.
LEARNING_RATE = 3e-3  # Constant, without warm-up.
WEIGHT_DECAY = 0.01  # AdamW's default.
N_HELD_OUT = 128  # Sequences on which every evaluation is made.
N_EVALUATIONS = 40  # Roughly this many in a run, after the one at step 0.
N_CHECKPOINTS = 10  # Roughly this many in a run, after the one at step 0.

# Generous estimates of the disk space that a run needs.
_BYTES_PER_PARAMETER = 4  # float32.
_OVERHEAD_BYTES_PER_MODEL = 16_384  # Its folder, its config, and the header of its weights.
_HISTORY_BYTES_PER_HEAD = 20_000  # Its scores at every evaluation. The model's own measures take about as much.

Snapshot = list[Tensor]  # A copy of each parameter, in the order of `model.parameters()`.


@dataclass(frozen=True, eq=False, repr=False)
class TrainingRun(Result):
    """What was measured during a training run, and where the run was saved.

    Attributes:
        history: A row for each evaluated `step`, with the held-out `loss`, the `accuracy` on repeats, the
            `in_context` score (the loss at late positions minus that at early ones), the best head's `induction` and
            `previous_token` scores, and every head's scores under `heads`.
        change_step: The step of the phase change: the first in `history` with an accuracy of 50%. None without one.
        interrupted: Whether Ctrl-C ended the run early.
        folder: The folder of the model, as it was given.
        checkpoints: The saved checkpoints, such as "step80". Each loads as a revision of the folder.
        provenance: The run's settings, and the versions of the libraries.
    """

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
        ending = "Interrupted after" if self.interrupted else "Trained for"
        if self.change_step:
            change = f"passed {PHASE_CHANGE_ACCURACY:.0%} at step {self.change_step}"
        else:
            change = f"never passed {PHASE_CHANGE_ACCURACY:.0%}"
        return (
            f"{ending} {last['step']} steps and saved in {self.folder}. "
            f"Accuracy on repeats {change} and is {last['accuracy']:.0%}; "
            f"the best induction score is {last['induction']:.2f}."
        )


@torch_modes.default_modes()  # None of the caller's autocast or default dtype. Gradients are off outside the loop.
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
    """Train a small attention-only model on the CPU, on sequences with repeats, and record how induction forms.

    Ctrl-C ends training early: what has been trained is saved, and the result says `interrupted`.

    Args:
        folder: Where the model, its checkpoints and its history are saved. It can then be given as a model.
        steps: The number of optimiser steps.
        layers: The number of layers, from 1 to 16.
        heads: The number of heads in each layer, from 1 to 16. They share a width of 64.
        period: If given, every sequence repeats with this period, from 2 to 32. By default the distance of a
            repeat varies.
        seed: The seed of the initial weights and of the data.
        overwrite: Whether to replace a model that is in the folder already, with its checkpoints and history.

    Returns:
        A `TrainingRun`, with the `history` of measurements, the `change_step` at which accuracy on repeats reached
        50%, and the names of the `checkpoints`.

    Caveats:
        One layer does not learn induction at this size. With a fixed `period` the model reaches a high accuracy by
        copying from a fixed distance, which is not induction. Nothing is written until training ends, so a kill
        loses the run, and leaves any earlier one as it was.

    Example:
        >>> import circuits
        >>> run = circuits.train("my-run", steps=2)
        >>> run.checkpoints
        ('step0', 'step1', 'step2')
    """
    seed = require_seed(seed)
    steps = require_count("steps", steps, low=1, high=10**7)
    layers = require_count("layers", layers, low=1, high=16)
    heads = require_count("heads", heads, low=1, high=16)
    if period is not None:
        period = require_count("period", period, low=2, high=data.MAX_PASSAGE_LENGTH)
    path = saved_models.prepare_folder(folder, overwrite)
    disk.check_writable(path / saved_models.HISTORY)
    outputs.require_replaceable(path / saved_models.HISTORY, outputs.TRAINING_HISTORY, overwrite)

    sizes = Sizes(
        n_layers=layers, n_heads=heads, d_model=D_MODEL, d_head=D_MODEL // heads, d_vocab=data.D_VOCAB, n_ctx=data.N_CTX
    )
    model = _initial_model(sizes, str(folder), seed)
    disk.require_free_space(path, _bytes_needed(model, sizes, steps))
    trainer = _Trainer(model, period, seed)
    interrupted = False
    try:
        trainer.run(steps)
    except KeyboardInterrupt:
        interrupted = True

    with _ignoring_ctrl_c():
        trainer.record_last_step()
        settings = {"steps": steps, "layers": layers, "heads": heads, "period": period, "seed": seed}
        run = TrainingRun(
            history=tuple(trainer.history),
            change_step=phase_change_step(trainer.history),
            interrupted=interrupted,
            folder=str(folder),
            checkpoints=tuple(trainer.checkpoints),
            provenance={**settings, "versions": versions()},
        )
        return _save_run(path, model, sizes, trainer.checkpoints, run)


class _Trainer:
    """The state of a training run, which is kept when Ctrl-C ends the loop. Step 0 is recorded on creation."""

    def __init__(self, model: TransformerBridge, period: int | None, seed: int) -> None:
        self.model = model
        self.period = period
        self.seed = seed
        self.rng = np.random.default_rng(seed)
        self.held_out_tokens, self.held_out_predictable = data.sample_batch(self.rng, N_HELD_OUT, period)
        self.optimiser = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)
        self.step = 0
        self.history: list[dict[str, Any]] = []
        self.checkpoints: dict[str, Snapshot] = {}
        self._record_evaluation()
        self._record_checkpoint()

    def run(self, steps: int) -> None:
        """Train up to step `steps`, with evaluations and checkpoints at regular intervals."""
        with progress.step("Training", steps) as advance, torch.enable_grad():
            while self.step < steps:
                tokens, _ = data.sample_batch(self.rng, BATCH_SIZE, self.period)
                self.optimiser.zero_grad()
                next_token_losses(self.model(tokens), tokens).mean().backward()
                self.optimiser.step()
                self.step += 1
                if self.step % _interval(steps, N_EVALUATIONS) == 0:
                    self._record_evaluation()
                if self.step % _interval(steps, N_CHECKPOINTS) == 0:
                    self._record_checkpoint()
                advance(1)

    def record_last_step(self) -> None:
        """Make sure that the step at which training ended has an evaluation and a checkpoint."""
        if self.history[-1]["step"] != self.step:
            self._record_evaluation()
        self._record_checkpoint()

    def _record_evaluation(self) -> None:
        measures = evaluate(self.model, self.held_out_tokens, self.held_out_predictable, self.seed)
        self.history.append({"step": self.step, **measures})

    def _record_checkpoint(self) -> None:
        self.checkpoints[f"step{self.step}"] = [parameter.detach().clone() for parameter in self.model.parameters()]


def _interval(steps: int, n_events: int) -> int:
    """Return the number of steps between events, for about `n_events` of them in a run."""
    return max(1, steps // n_events)


def _initial_model(sizes: Sizes, name: str, seed: int) -> TransformerBridge:
    """Return a model with random embeddings of unit variance, matrices of variance 1 / (3 d_model), and zero biases.

    With the usual standard deviation of 0.02, the phase change comes much later.
    """
    model = native_model.zero_model(sizes, name)
    generator = torch.Generator().manual_seed(seed)
    embeddings = native_model.embedding_weights(model)
    matrices = [layer[name] for layer in native_model.layer_weights(model) for name in ("W_Q", "W_K", "W_V", "W_O")]
    with torch.no_grad():
        for weight in (embeddings["W_E"], embeddings["W_pos"]):
            weight.copy_(torch.randn(weight.shape, generator=generator))
        for weight in (*matrices, embeddings["W_U"]):
            weight.copy_(torch.randn(weight.shape, generator=generator) / (3 * sizes.d_model) ** 0.5)
    return model


def _bytes_needed(model: TransformerBridge, sizes: Sizes, steps: int) -> int:
    """Estimate the disk space of a run's files."""
    # Besides the regular checkpoints there are those of the first and the last step, and the model itself.
    n_models = steps // _interval(steps, N_CHECKPOINTS) + 3
    n_parameters = sum(parameter.numel() for parameter in model.parameters())
    model_bytes = _BYTES_PER_PARAMETER * n_parameters + _OVERHEAD_BYTES_PER_MODEL
    history_bytes = _HISTORY_BYTES_PER_HEAD * (1 + sizes.n_layers * sizes.n_heads)
    return n_models * model_bytes + history_bytes


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """Ignore Ctrl-C during the block, so that a second one does not cut short the saving that the first asked for."""
    if threading.current_thread() is not threading.main_thread():  # Only the main thread receives signals.
        yield
        return
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _save_run(
    folder: Path, model: TransformerBridge, sizes: Sizes, checkpoints: dict[str, Snapshot], run: TrainingRun
) -> TrainingRun:
    """Write the model, its history and its checkpoints, which together replace any earlier run in the folder.

    Checkpoints that cannot be written, as on a full disk, are left out with a warning, and the returned run lists
    only the others. The model's weights are overwritten with each checkpoint's in turn.
    """
    # Files go into the hidden folder `draft`, and are moved into place when the block ends.
    with folder_swap.replacing(folder, stale=saved_models.files_of_old_run(folder)) as draft:
        saved_models.write(model, sizes, draft)
        _write_history(run, draft)
        for n_written, (name, snapshot) in enumerate(checkpoints.items()):
            for parameter, saved_value in zip(model.parameters(), snapshot, strict=True):
                parameter.detach().copy_(saved_value)
            checkpoint_folder = draft / manifest.CHECKPOINTS / name
            try:
                saved_models.write(model, sizes, disk.make_folder(checkpoint_folder))
            except CircuitsError as error:
                shutil.rmtree(checkpoint_folder, ignore_errors=True)
                warn(f"the checkpoints from {name} on are lost: {error}")
                run = replace(run, checkpoints=run.checkpoints[:n_written])
                with suppress(CircuitsError):  # A history that lists too many checkpoints is better than no model.
                    _write_history(run, draft)
                break
    return run


def _write_history(run: TrainingRun, folder: Path) -> None:
    disk.write_json(folder / saved_models.HISTORY, formats.TRAINING_HISTORY.header() | to_json_value(run))
