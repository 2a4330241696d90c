"""Probe sequences as a `Task`, for the analyses that take one."""

from circuits.errors import require_count, require_seed
from circuits.probe.engine.known_tokens import TokenIds, probe_vocabulary
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.open_model import open_model
from circuits.probe.tasks.generated.repeated_sequences import draw_repeated, random_generator
from circuits.probe.tasks.task import Task


def induction_task(
    model: ModelLike, *, seed: int = 0, n_sequences: int = 8, tokens: TokenIds | None = None, context: int | None = None
) -> Task:
    """Make the task of predicting a repeated segment of random tokens.

    A clean prompt is BOS, filler, a segment of 20 tokens, filler, and the segment again. In its corrupt prompt the
    first copy is replaced by other tokens. Predictions count from the third token of the second copy on.

    Args:
        model: A name, a folder, or a loaded model. A few short runs show which ids and lengths it handles.
        seed: The seed of the random tokens.
        n_sequences: The number of pairs of prompts.
        tokens: The ids to draw random tokens from, such as `range(1, 64)`. By default, all that the model knows.
        context: The greatest length of a random sequence. By default the model's context, or less if it fails at that.

    Returns:
        A `Task` for `patch_heads`, `ablate`, `discover` and the like. It has `answers` and no `wrong_answers`.

    Caveats:
        The token ids suit only this model's vocabulary, and the segment is shorter where that or the context is
        small. The second copy is the same in both prompts, so patching cannot reveal a head that reads only from it.

    Example:
        >>> import circuits
        >>> task = circuits.induction_task(circuits.load("toy"), n_sequences=4)
        >>> tuple(task.answers.shape)
        (4, 18)
    """
    seed = require_seed(seed)
    n_sequences = require_count("the number of sequences", n_sequences, 1, 10_000)
    with open_model(model) as adapter:  # Loads the model if need be. `adapter` is our wrapper around it.
        probes = draw_repeated(probe_vocabulary(adapter, tokens, context), random_generator(seed, "test"), n_sequences)
    return probes.task(corrupt=probes.unrepeated)
