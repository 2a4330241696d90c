"""`circuits.compare`: say what changed between two models, or between two results of one kind.

1. Each side that is a model is analysed. Without a task it gets a `Verdict`, the causal test for an induction circuit
   that `circuits.confirm` runs. With a task, each head's output is patched.
2. Two models are given the same token ids wherever their tokenizers allow it, so that only the weights differ.
3. The two results are compared number by number, each change with a 95% interval.
"""

import os
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Int

from circuits import loader
from circuits.errors import require, require_count, require_seed
from circuits.probe.engine.known_tokens import TokenIds, probe_vocabulary
from circuits.probe.induction.confirm import SEQUENCES, make_verdict
from circuits.probe.induction.verdict import Verdict
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.running.open_model import open_model
from circuits.probe.patching.patch import patch_heads
from circuits.probe.tasks.files.prompt_pairs import PairsLike, read
from circuits.probe.tasks.generated.repeated_sequences import MIN_TOKENS
from circuits.probe.tasks.metrics import MetricLike
from circuits.probe.tasks.task import Task
from circuits.provenance import records_options
from circuits.store.manifest import split_revision
from circuits.store.saved_results import as_result
from circuits.studies.comparison.comparability import defining_settings
from circuits.studies.comparison.comparison_result import Comparison
from circuits.studies.comparison.differences import compare_results

_UNNAMED_METRICS = ("<lambda>", "custom")  # What results call a metric function that has no name.
_MIN_SHARED_VOCABULARY = 0.9  # Share of each model's ordinary tokens that both must have, to be given the same ids.


@runtime_checkable
class _Report(Protocol):
    """The type of `circuits.report`'s result, whose class is in a package that this one may not import."""

    circuit: Verdict
    command: str


class _Token(NamedTuple):
    """A token's id, and the text that a model's tokenizer gives it."""

    id: int
    text: str


@records_options
def compare(
    a: Any,
    b: Any,
    task: Task | PairsLike | None = None,
    *,
    seed: int = 0,
    n_sequences: int = SEQUENCES,
    search: bool = True,
    metric: MetricLike = None,
    verbatim: bool = False,
    skip_bad: bool = False,
) -> Comparison:
    """Say what changed from `a` to `b`: two models, or two results of one kind.

    Models are compared by their verdicts on induction and their head scores (see `confirm`), or with a `task` by each
    head's effect on it (see `patch_heads`). A model can also be compared with a saved verdict.

    Args:
        a: A model (a name, "name@revision", a folder, "toy", or a loaded model), a result, or a saved result's file.
            A report stands for its verdict.
        b: The same, for the other side.
        task: A `Task`, or prompt pairs in any form that `Task.from_prompts` reads. Only for two models.
        seed: The seed of the verdicts' random sequences. If one side is a saved verdict, its seed is used.
        n_sequences: How many sequences the verdicts are tested on. A saved verdict's own number is used too.
        search: Whether a verdict may search for a circuit, as in `confirm`.
        metric: The task's metric, as in `patch_heads`.
        verbatim: Take the prompts and answers exactly as they are, with no space added or dropped.
        skip_bad: Drop the pairs that cannot be used, with a warning, in place of refusing them.

    Returns:
        A `Comparison`. `changes` has a row for each number, with its values `a` and `b`, and the `change` with its
        95% interval. `members` lists the heads and edges that were lost and gained, and `notes` what else differs.

    Caveats:
        Head by head, a comparison means something only where one model was made from the other, as a fine-tune or a
        checkpoint is. Models of different shapes are compared by role, such as "best induction head". The intervals
        are not corrected for the number of rows, and paired ones are narrow, so read the size of a change too. Both
        models are in memory at once.

    Example:
        >>> import circuits
        >>> blurred = circuits.handbuilt.induction_model(sharpness=0.001)
        >>> comparison = circuits.compare(blurred, "toy", search=False)
        >>> comparison.verdicts
        ('absent', 'confirmed (by key)')
        >>> comparison.members["induction_heads"]["gained"]
        ['L1H0']
    """
    seed = require_seed(seed)
    n_sequences = require_count("the number of sequences", n_sequences, 4, 10_000)
    result_a = _result_or_none(a)
    result_b = _result_or_none(b)
    require(task is not None or metric is None, "a metric needs a task")

    if result_a is not None and result_b is not None:
        require(task is None, "results are compared as they are, without a task")
        return _compare_given_results(result_a, result_b)

    if result_a is None and result_b is None:
        model_a = _load(a)
        model_b = _load(b)
        if task is None:
            return _compare_verdicts(model_a, model_b, seed, n_sequences, search)
        tasks = _tasks_for_both(model_a, model_b, task, verbatim=verbatim, skip_bad=skip_bad)
        return _compare_head_effects(model_a, model_b, *tasks, metric=metric)

    # One side is a model, and the other a result.
    saved = result_b if result_a is None else result_a
    require(isinstance(saved, Verdict) and task is None, "a model is compared with a model, or with a saved verdict")
    with saved._reporting_file_damage():  # If it was loaded from a file, a missing key is reported as damage to that.
        saved_seed = saved.provenance["seed"]
        saved_n_sequences = saved.provenance["sequences"]
        saved_options = saved.provenance.get("options", {})
        given = {name: saved_options.get(name) for name in ("tokens", "context")}
    if (saved_seed, saved_n_sequences) != (seed, n_sequences):
        # A fresh call makes `records_options` record the options that really ran.
        sides = (a, saved) if result_a is None else (saved, b)
        return compare(*sides, seed=saved_seed, n_sequences=saved_n_sequences, search=search)
    if result_a is None:
        return compare_results(_verdict(_load(a), seed, n_sequences, search, **given), saved)
    return compare_results(saved, _verdict(_load(b), seed, n_sequences, search, **given))


def _result_or_none(side: Any) -> Any:
    """Return the result that one side is or names, or None if it is a model. A report gives its verdict."""
    result = as_result(side)
    return result.circuit if isinstance(result, _Report) else result


def _load(model: Any) -> Any:
    """Load a model that is given by its name, "name@revision" or folder. A loaded model is returned as it is."""
    if not isinstance(model, str | os.PathLike):
        return model
    name, revision = split_revision(os.fspath(model))
    return loader.load(name, revision=revision)


def _compare_given_results(a: Any, b: Any) -> Comparison:
    """Compare results that the caller made, with a note if their metric's name does not identify it."""
    comparison = compare_results(a, b)
    if defining_settings(a).get("metric") in _UNNAMED_METRICS:
        return _with_note(comparison, "The metric is a function without a name: see that both used the same one.")
    return comparison


def _compare_verdicts(model_a: Any, model_b: Any, seed: int, n_sequences: int, search: bool) -> Comparison:
    """Test both models for induction, on the same sequences if their vocabularies allow it."""
    models = (model_a, model_b)
    token_ids = _shared_token_ids(model_a, model_b)
    if token_ids is None:
        return compare_results(*(_verdict(model, seed, n_sequences, search) for model in models))
    known_a, known_b = map(_known_vocabulary, models)
    if known_a.notes or known_b.notes:  # One of them was narrowed.
        given = _probes_for_both(known_a, known_b, token_ids)
        return compare_results(*(_verdict(model, seed, n_sequences, search, **given) for model in models))
    # Idle heads attend to the first token. If the models had different ones, that would look like a change of the
    # weights. So both get the first model's, provided that its id stands for the same text in the second.
    first_token = _first_token(model_a)
    b_has_that_token = _first_token(model_b, override=first_token.id) == first_token
    first_token_id = first_token.id if b_has_that_token else None
    verdicts = [
        _verdict(model, seed, n_sequences, search, token_ids=token_ids, first_token_id=first_token_id)
        for model in models
    ]
    comparison = compare_results(*verdicts)
    if b_has_that_token:
        return _note_borrowed_first_token(comparison, first_token, model_b)
    return comparison


def _compare_head_effects(model_a: Any, model_b: Any, task_a: Task, task_b: Task, *, metric: MetricLike) -> Comparison:
    """Patch every head of both models, and compare the effects."""
    sweep_a = patch_heads(model_a, task_a, metric=metric)
    sweep_b = patch_heads(model_b, task_b, metric=metric)
    comparison = compare_results(sweep_a, sweep_b)
    first_token = _first_token(model_a)
    if task_a is task_b and task_a.clean[0, 0] == first_token.id:
        return _note_borrowed_first_token(comparison, first_token, model_b)
    return comparison


def _note_borrowed_first_token(comparison: Comparison, used: _Token, model_b: Any) -> Comparison:
    """Add a note if the token that started both models' sequences is not the second model's usual one."""
    usual = _first_token(model_b)
    if usual == used:
        return comparison
    note = f"Both start with {used.text!r}. The second model's own first token is {usual.text!r}."
    return _with_note(comparison, note)


def _with_note(comparison: Comparison, note: str) -> Comparison:
    return replace(comparison, notes=(*comparison.notes, note))


def _verdict(
    model: Any,
    seed: int,
    n_sequences: int,
    search: bool,
    *,
    tokens: TokenIds | None = None,
    context: int | None = None,
    token_ids: Int[np.ndarray, "token"] | None = None,
    first_token_id: int | None = None,
) -> Verdict:
    """Test a model for induction. `tokens` and `context` are as in `confirm`.

    `token_ids` and `first_token_id` are for a model that handles all its ordinary tokens, and stand in for those.
    """
    with open_model(model) as adapter:
        if token_ids is None:
            vocabulary = probe_vocabulary(adapter, tokens, context)
        else:
            vocabulary = Vocabulary(adapter)
            vocabulary.ordinary_ids = token_ids
        if first_token_id is not None:
            vocabulary.first_token = first_token_id
        verdict = make_verdict(vocabulary, seed, n_sequences, search)
    verdict.provenance["options"] = {"seed": seed, "n_sequences": n_sequences, "search": search}
    return verdict


def _probes_for_both(known_a: Vocabulary, known_b: Vocabulary, shared_ids: Int[np.ndarray, "token"]) -> dict[str, Any]:
    """Return the `tokens` and `context` that both models handle, or nothing if they know different ids.

    An early checkpoint handles nothing, and so is not narrowed. It is then tested on what the other model knows.
    """
    ids = np.intersect1d(np.intersect1d(known_a.ordinary_ids, known_b.ordinary_ids), shared_ids)
    fewest = min(len(known_a.ordinary_ids), len(known_b.ordinary_ids))
    if len(ids) < max(MIN_TOKENS, _MIN_SHARED_VOCABULARY * fewest):
        return {}
    return {"tokens": ids, "context": min(known_a.context, known_b.context)}


def _known_vocabulary(model: Any) -> Vocabulary:
    with open_model(model) as adapter:
        return probe_vocabulary(adapter)


def _tasks_for_both(model_a: Any, model_b: Any, pairs: Task | PairsLike, **options: Any) -> tuple[Task, Task]:
    """Tokenise the prompt pairs for each model.

    The first model's task serves both, BOS included, if its token ids mean the same to the second.
    """
    vocabularies_agree = _shared_token_ids(model_a, model_b) is not None
    if isinstance(pairs, Task):
        require(
            vocabularies_agree and _means_the_same(pairs, model_a, model_b),
            "a Task is token ids, and these tokenizers differ: give its file",
        )
        return pairs, pairs
    table = read(pairs)
    task_a = Task.from_prompts(model_a, table, **options)
    if vocabularies_agree and _means_the_same(task_a, model_a, model_b):
        return task_a, task_a
    require(
        not any(isinstance(pair.clean, tuple) for pair in table.rows),
        "the prompts are token ids, and these tokenizers differ: give them as text",
    )
    return task_a, Task.from_prompts(model_b, table, **options)


def _means_the_same(task: Task, model_a: Any, model_b: Any) -> bool:
    """Say whether every id in the task stands for the same text in both models' tokenizers."""
    token_ids = _token_ids_in(task)
    return _token_texts(model_a, token_ids) == _token_texts(model_b, token_ids)


def _token_ids_in(task: Task) -> set[int]:
    """Return every token id in a task's prompts and answers."""
    token_ids: set[int] = set()
    for answers in task.full_answers:  # One entry for each example, if answers are sets or have several tokens.
        token_ids.update(*answers.right, *answers.wrong)
    for tokens in (task.clean, task.corrupt, task.answers, task.wrong_answers):
        if tokens is not None:
            token_ids.update(tokens.unique().tolist())
    return token_ids


def _token_texts(model: Any, token_ids: set[int]) -> list[str]:
    """Return the text of each of these ids that the model has, in the order of the ids."""
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)
        return [vocabulary.token_texts([token])[0] for token in sorted(token_ids) if token < vocabulary.size]


def _shared_token_ids(model_a: Any, model_b: Any) -> Int[np.ndarray, "token"] | None:
    """Return the ids that are the same ordinary token in both models, or None if too few are.

    A fine-tune may have made a few tokens special. Drawing from each model's own list would then shift every draw.
    """
    tokens_a = _ordinary_tokens(model_a)
    tokens_b = _ordinary_tokens(model_b)
    shared_ids = sorted(token_id for token_id, _ in tokens_a & tokens_b)
    if len(shared_ids) < _MIN_SHARED_VOCABULARY * max(len(tokens_a), len(tokens_b)):
        return None
    return np.array(shared_ids)


def _ordinary_tokens(model: Any) -> set[tuple[int, str]]:
    """Return (id, text) of the tokens that random sequences are drawn from: not special, banned or untrained."""
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)
        token_ids = vocabulary.ordinary_ids.tolist()
        if vocabulary.tokenizer is None:
            return {(token_id, "") for token_id in token_ids}
        return set(zip(token_ids, vocabulary.tokenizer.convert_ids_to_tokens(token_ids), strict=True))


def _first_token(model: Any, override: int | None = None) -> _Token:
    """Return the token that starts the model's sequences (usually BOS), or `override` if the model has that id."""
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)
        token_id = vocabulary.first_token
        if override is not None and override < vocabulary.size:
            token_id = override
        return _Token(token_id, vocabulary.token_texts([token_id])[0])
