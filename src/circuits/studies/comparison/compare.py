"""Two models, asked the same question on the same sequences."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from circuits import loader
from circuits.errors import require, require_count, require_seed
from circuits.probe.induction.confirm import SEQUENCES, make_verdict
from circuits.probe.induction.verdict import Verdict
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.running.access import open_model
from circuits.probe.patching.patch import MetricLike, patch_heads
from circuits.probe.tasks.files.prompt_pairs import Pairs, read
from circuits.probe.tasks.task import Task
from circuits.provenance import records_options
from circuits.store.manifest import split_revision
from circuits.store.saved_results import as_result
from circuits.studies.comparison.changes import Comparison
from circuits.studies.comparison.pairing import between

_UNNAMED = ("<lambda>", "custom")
_SHARED = 0.9  # Of each model's ordinary tokens, for both to be probed with the same ones.


@records_options
def compare(
    a: Any,
    b: Any,
    task: Task | Pairs | None = None,
    *,
    seed: int = 0,
    n_sequences: int = SEQUENCES,
    search: bool = True,
    metric: MetricLike = None,
    verbatim: bool = False,
    skip_bad: bool = False,
) -> Comparison:
    """What changed from `a` to `b`: two models, `"name@revision"`s, results of one kind, or files of those.

    Models are compared by their verdicts and head scores, or with a `task` by each head's effect on it, in
    that `metric`. `verbatim` and `skip_bad` are those of `Task.from_prompts`. A model beside a saved verdict is tested
    with that verdict's seed and sequences.

    Head by head means something only where one model was made from the other, as a fine-tune or a checkpoint is.
    """
    seed, n_sequences = require_seed(seed), require_count("the number of sequences", n_sequences, 4, 10_000)
    results = [getattr(one, "circuit", one) for one in map(as_result, (a, b))]  # A report stands for its verdict.
    require(task is not None or metric is None, "a metric needs a task")
    if all(results):
        require(task is None, "results are compared as they are, without a task")
        found = between(*results)
        unnamed = ("The metric is a function without a name: see that both used the same one.",)
        return replace(found, notes=found.notes + unnamed * (getattr(results[0], "metric", "") in _UNNAMED))
    if known := results[0] or results[1]:
        require(
            isinstance(known, Verdict) and task is None, "a model is compared with a model, or with a saved verdict"
        )
        with known._blaming_its_file():
            its_seed, its_sequences = known.provenance["seed"], known.provenance["sequences"]
        if (its_seed, its_sequences) != (seed, n_sequences):
            return compare(results[0] or a, results[1] or b, seed=its_seed, n_sequences=its_sequences, search=search)
    loaded: list[Any] = [None if result else _loaded(one) for one, result in zip((a, b), results, strict=True)]
    if task is not None:
        tasks = _tasks(*loaded, pairs=task, verbatim=verbatim, skip_bad=skip_bad)
        found = between(*(patch_heads(*side, metric=metric) for side in zip(loaded, tasks, strict=True)))
        start, shared = _first_token(loaded[0]), tasks[0] is tasks[1]
        return _started(found, start, loaded[1]) if shared and tasks[0].clean[0, 0] == start[0] else found
    if known or (tokens := _shared_tokens(*loaded)) is None:
        each = zip(loaded, results, strict=True)
        return between(*(result or _verdict(one, seed, n_sequences, search) for one, result in each))
    # Many heads rest on the first token, so another one there would pass for a change of the weights.
    start = _first_token(loaded[0])
    shared = _first_token(loaded[1], start[0]) == start
    same: dict[str, Any] = {"ordinary": tokens} | ({"start": start[0]} if shared else {})
    found = between(*(_verdict(one, seed, n_sequences, search, **same) for one in loaded))
    return _started(found, start, loaded[1]) if shared else found


def _started(found: Comparison, start: tuple[int, str], second: Any) -> Comparison:
    own = _first_token(second)
    note = f"Both start with {start[1]!r}. The second model's own first token is {own[1]!r}."
    return found if own == start else replace(found, notes=(*found.notes, note))


def _tasks(a: Any, b: Any, *, pairs: Task | Pairs, **options: Any) -> tuple[Task, Task]:
    """The first model's token ids serve both, BOS included, if they mean the same to the second."""
    agree = _shared_tokens(a, b) is not None
    if isinstance(pairs, Task):
        require(agree, "a Task is token ids, and these tokenizers differ: give its file")
        return pairs, pairs
    own = Task.from_prompts(a, table := read(pairs), **options)
    answers = (token for both in own.full_answers for side in both for answer in side for token in answer)
    arrays = (one for one in (own.clean, own.corrupt, own.answers, own.wrong_answers) if one is not None)
    used = {*answers, *(token for one in arrays for token in one.unique().tolist())}
    if agree and _spellings(a, used) == _spellings(b, used):
        return own, own
    return own, Task.from_prompts(b, table, **options)


def _spellings(model: Any, tokens: set[int]) -> list[str]:
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)
        return [vocabulary.token_texts([token])[0] for token in sorted(tokens) if token < vocabulary.size]


def _loaded(model: Any) -> Any:
    if not isinstance(model, str | os.PathLike):
        return model
    name, revision = split_revision(os.fspath(model))
    return loader.load(name, revision=revision)


def _tokens(model: Any) -> set[tuple[int, str]]:
    """The ordinary ids, each with what it stands for."""
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)
        ids, tokenizer = vocabulary.ordinary.tolist(), vocabulary.tokenizer
        return set(
            zip(ids, [""] * len(ids) if tokenizer is None else tokenizer.convert_ids_to_tokens(ids), strict=True)
        )


def _shared_tokens(a: Any, b: Any) -> np.ndarray | None:
    """A fine-tune may have made a few tokens special, which would shift every random draw."""
    own, other = _tokens(a), _tokens(b)
    shared = sorted(token for token, _ in own & other)
    return np.array(shared) if len(shared) >= _SHARED * max(len(own), len(other)) else None


def _first_token(model: Any, token: int | None = None) -> tuple[int, str]:
    """Its own or this one, and what that stands for."""
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)
        token = vocabulary.first_token if token is None or token >= vocabulary.size else token
        return token, vocabulary.token_texts([token])[0]


def _verdict(model: Any, seed: int, n_sequences: int, search: bool, **tokens: Any) -> Verdict:
    """`tokens` stand in for those of the model's own vocabulary."""
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)
        vars(vocabulary).update(tokens)
        verdict = make_verdict(vocabulary, seed, n_sequences, search)
    verdict.provenance["options"] = {"seed": seed, "n_sequences": n_sequences, "search": search}
    return verdict
