"""Choose the token ids and the length of probe sequences, so that a model is tested on what it can handle.

A small model often has more embedding rows and more positions than its training used. On those it predicts nothing,
whatever circuits it has. `probe_vocabulary` makes a few short trial runs, and changes nothing unless they show this:

1. A model that predicts nearly all of a repeat is probed on every ordinary id, at full length.
2. Training pushes down the logits of all ids that never occur. If a wide gap separates such ids from the rest, and the
   model does not predict them even when they are repeated, they are left out.
3. If the model fails at full length and clearly succeeds on shorter sequences, or after another first token, those
   are used.
4. If it still fails, it is tried on just the ids that it ever predicts, and those are used if it clearly succeeds.

The trials have a fixed seed and a random stream of their own, so no result is measured on the sequences that chose its
ids and length.
"""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from math import ceil
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import memory
from circuits.errors import require, require_count
from circuits.probe.engine.driver import Driver
from circuits.probe.model.anatomy.vocabulary import BANNED_LOGIT_GAP, Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running import memory_estimates
from circuits.probe.model.running.readout import LogitRequest
from circuits.probe.tasks.generated.repeated_sequences import (
    MIN_CONTEXT,
    MIN_TOKENS,
    RepeatedSequences,
    draw_repeated,
    random_generator,
)
from circuits.token_ranges import format_ranges, shorten_ranges

Ids = Int[np.ndarray, "token"]
Prior = Float[np.ndarray, "token"]  # Each id's mean log-probability as the next token, up to a constant.
TokenIds = Iterable[int] | Int[np.ndarray, "token"] | Int[Tensor, "token"]

# Accuracies on the later half of a repeat.
_NEARLY_ALL = 0.9  # From here on, too few ids can be unknown to matter.
_MOST = 0.6  # Below this, other lengths and first tokens are tried.
_CLEAR_GAIN = 0.25  # What a narrower probe must gain, over the wider one and over copying from a fixed distance.
_NEGLIGIBLE = 0.1  # An accuracy, or a difference of two, that may be noise.

_SEGMENT = 32  # The longest segment that scores and verdicts use.
_FULL_LENGTH = 92  # The longest sequence with that segment.
_SHORTER_CONTEXTS = (64, 48, 32, 24, 16, 12)
_SCREENING_CONTEXTS = (32, 16)  # A model that predicts nothing at either is not tried at the others.
_COPYING_CONTEXT = 24  # The length of the sequences that try single ids.

# A trial has about `_TRIAL_WORK / weights` tokens, within these bounds.
_TRIAL_WORK = 4e10
_MIN_TRIAL_TOKENS = 384
_MAX_TRIAL_TOKENS = 1024
_MAX_TRIAL_SEQUENCES = 24

_PRIOR_LENGTH = 8  # Tokens in a sequence that measures the prior. Any model was trained on that many positions.
_PRIOR_ROUNDS = 3
_OUTLIERS = 16  # The most ids in the first round's input.
_FAR_MORE = 2.0  # A ratio of two gaps that is no accident.
_MIN_GAP_NATS = 1.0
_MIN_GAP_DEVIATIONS = 3.0  # In standard deviations of the ids below the gap. Random weights leave no such gap.
_MIN_KNOWN_PROBABILITY = 0.5  # Of the ids above the gap.
_MIN_PROBABILITY_OF_FEW = 0.99  # If they are too few for a probe. With less, the others are rare, and not unknown.
_MIN_UNKNOWN_SHARE = 0.05  # Every real vocabulary has a few dead ids, which change no verdict.


@dataclass(frozen=True)
class _Probe:
    """What probe sequences are made of: the ids to draw from, the id at position 0, and the greatest length."""

    ids: tuple[int, ...]
    first_token: int
    context: int


def probe_vocabulary(adapter: Adapter, tokens: TokenIds | None = None, context: int | None = None) -> Vocabulary:
    """Return the vocabulary that random sequences are drawn from: the ids and the context that the model can handle.

    `tokens` and `context` are the user's, and what is given is not searched for. If the model knows too few ids for a
    probe, nothing is narrowed, and the vocabulary's `too_few_known` lists them.
    """
    whole = Vocabulary(adapter)
    if context is not None:
        context = require_count("context", context, MIN_CONTEXT, adapter.n_ctx)
    ids = whole.ordinary_ids if tokens is None else _checked_ids(whole, tokens)
    start = _Probe(tuple(ids.tolist()), whole.first_token, context or adapter.n_ctx)

    key = (probe_vocabulary, start, tokens is None, context is None)
    if key not in adapter.cache:
        adapter.cache[key] = _choose(whole, start, may_narrow=tokens is None, may_shorten=context is None)
    chosen = adapter.cache[key]
    if len(chosen.ids) < MIN_TOKENS <= len(start.ids):
        whole.too_few_known = chosen.ids
        chosen = start

    vocabulary = _vocabulary_of(whole, chosen)
    _record_choices(vocabulary, start, tokens_given=tokens is not None, context_given=context is not None)
    return vocabulary


@memory.retried_in_smaller_batches
def _choose(whole: Vocabulary, start: _Probe, *, may_narrow: bool, may_shorten: bool) -> _Probe:
    """Run the trials, and return `start` or a narrower probe."""
    trials = _Trials(whole, may_shorten)
    if len(start.ids) < MIN_TOKENS or start.context < MIN_CONTEXT or trials.accuracy(start) >= _NEARLY_ALL:
        return start
    return _find_known(trials, start) if may_narrow else trials.best_form(start)


def _checked_ids(vocabulary: Vocabulary, tokens: Any) -> Ids:
    """Return the user's ids in ascending order, without the one that stands at position 0."""
    size = vocabulary.size
    is_array = hasattr(tokens, "ndim")
    require(
        tokens.ndim == 1 if is_array else isinstance(tokens, Iterable) and not isinstance(tokens, str | bytes),
        "tokens must be a flat list of token ids, such as range(1, 64)",
    )
    # More ids than the model has include a wrong or a repeated one, so the rest need not be read.
    given = tokens[: size + 1].tolist() if is_array else islice(tokens, size + 1)
    checked = [require_count("a token id", token, 0, size - 1) for token in given]
    ids, counts = np.unique(np.array(checked, dtype=np.int64), return_counts=True)
    require(len(ids) == len(checked), f"tokens repeats the ids {shorten_ranges(format_ranges(ids[counts > 1]))}")
    ids = ids[ids != vocabulary.first_token]
    require(
        len(ids) >= MIN_TOKENS,
        f"a probe needs {MIN_TOKENS} ids besides {vocabulary.first_token}, which opens it; tokens has {len(ids)}",
    )
    return ids


def _vocabulary_of(whole: Vocabulary, probe: _Probe) -> Vocabulary:
    vocabulary = copy(whole)
    vocabulary.ordinary_ids = np.array(probe.ids)
    vocabulary.first_token = probe.first_token
    vocabulary.context = probe.context
    return vocabulary


def _record_choices(vocabulary: Vocabulary, start: _Probe, *, tokens_given: bool, context_given: bool) -> None:
    """Fill in the vocabulary's `settings` and `notes`, for whatever was given or differs from `start`."""
    ids, first_token = vocabulary.ordinary_ids, vocabulary.first_token
    settings: dict[str, Any] = {}
    notes = []
    left_out = set(start.ids) - {*ids.tolist(), first_token}
    if tokens_given or left_out:
        settings["probe_tokens"] = format_ranges(ids)
    if left_out:
        notes.append(
            f"Random tokens were drawn from {len(ids):,} ids that the model knows "
            f"({shorten_ranges(settings['probe_tokens'])}), and not from the other {len(left_out):,}."
        )
    if context_given or vocabulary.context < start.context:
        settings["probe_context"] = vocabulary.context
    if vocabulary.context < start.context:
        notes.append(
            f"Random sequences were kept to {vocabulary.context} tokens: the model predicts a repeat in those, and "
            f"much less of it in longer ones, although its context is {start.context:,}."
        )
    if first_token != start.first_token:
        notes.append(f"Random sequences open with id {first_token}: after id {start.first_token} the model fails.")
    vocabulary.settings = settings
    vocabulary.notes = tuple(notes)


class _Trials:
    """Short runs that show what a model can handle.

    Attributes:
        n_tokens: About how many tokens one trial runs.
        accuracy: The share of the later half of a repeat that the model predicts. Untrained positions show there first.
    """

    def __init__(self, vocabulary: Vocabulary, may_shorten: bool) -> None:
        self.vocabulary = vocabulary
        self.adapter = vocabulary.adapter
        self.may_shorten = may_shorten
        self.n_tokens = int(np.clip(_TRIAL_WORK / self.adapter.n_weights, _MIN_TRIAL_TOKENS, _MAX_TRIAL_TOKENS))
        self.rng = random_generator(0, "trial", 1)
        self.draw = cache(self._draw)
        self.accuracy = cache(self._accuracy)

    def _draw(self, probe: _Probe) -> RepeatedSequences:
        count = min(_MAX_TRIAL_SEQUENCES, self.n_tokens // min(len(probe.ids), probe.context, _FULL_LENGTH))
        return draw_repeated(_vocabulary_of(self.vocabulary, probe), random_generator(0, "trial"), count, _SEGMENT)

    def sample(self, probe: _Probe, ids: Ids, prior: Prior | None = None) -> Int[Tensor, "row pos"]:
        """Draw short sequences of `ids`, evenly or by their prior. They are few, since all their logits are read."""
        shape = (min(_MAX_TRIAL_SEQUENCES, self.n_tokens // (4 * _PRIOR_LENGTH)), min(_PRIOR_LENGTH, probe.context))
        tokens = torch.from_numpy(self.rng.choice(ids, shape, p=None if prior is None else _probabilities(prior)))
        tokens[:, 0] = probe.first_token
        return tokens

    def _accuracy(self, probe: _Probe) -> float:
        sequences = self.draw(probe)
        task = sequences.task(corrupt=sequences.unrepeated)
        later_half = slice(task.positions.shape[1] // 2, None)
        predicted = self.predictions(task.clean, task.positions[:, later_half])
        return float((predicted == task.answers[:, later_half]).float().mean())

    def succeeds(self, probe: _Probe) -> bool:
        """Say whether the model predicts clearly more than copying from one fixed distance would."""
        sequences = self.draw(probe)
        n_distances = len((sequences.second_start - sequences.first_start).unique())
        return self.accuracy(probe) >= 1 / n_distances + _CLEAR_GAIN

    def best_length(self, probe: _Probe) -> _Probe:
        """Return the probe at the greatest length at which the model does about its best, if it fails at its own."""
        if not self.may_shorten or self.accuracy(probe) >= _MOST:
            return probe
        longest = int(self.draw(probe).lengths.max())
        shorter = [replace(probe, context=context) for context in _SHORTER_CONTEXTS if context < longest]
        screening = [short for short in shorter if short.context in _SCREENING_CONTEXTS]
        if screening and all(self.accuracy(short) < _NEGLIGIBLE for short in screening):
            return probe
        better = [short for short in shorter if self.clearly_better(short, probe)]
        best_accuracy = max(map(self.accuracy, better), default=0.0)
        return next((short for short in better if self.accuracy(short) >= best_accuracy - _NEGLIGIBLE), probe)

    def best_form(self, probe: _Probe) -> _Probe:
        """Return the probe at its best length, and opening with one of its own ids if the model fails after BOS."""
        with_bos = self.best_length(probe)
        if self.accuracy(with_bos) >= _MOST or len(probe.ids) <= MIN_TOKENS:
            return with_bos
        without_bos = self.best_length(replace(probe, ids=probe.ids[:-1], first_token=probe.ids[-1]))
        return without_bos if self.clearly_better(without_bos, with_bos) else with_bos

    def clearly_better(self, probe: _Probe, other: _Probe) -> bool:
        return self.succeeds(probe) and self.accuracy(probe) >= self.accuracy(other) + _CLEAR_GAIN

    def predictions(self, tokens: Int[Tensor, "row pos"], positions: Int[Tensor, "row n"]) -> Int[Tensor, "row n"]:
        """Return the most likely next token at these positions."""
        predicted = torch.empty_like(positions)
        for rows, logits in self._logits(tokens, positions):
            predicted[rows] = logits.argmax(-1).cpu()
        return predicted

    def prior(self, tokens: Int[Tensor, "row pos"]) -> Float[np.ndarray, "vocab"]:
        """Return each id's mean log-probability, up to a constant, over the positions before which it has not occurred.

        The others are left out because a model may raise any id that it has just read, known or not.
        """
        size = self.adapter.d_vocab
        sums, counts = torch.zeros(2, size)
        for rows, logits in self._logits(tokens, _all_positions(tokens)):
            for row, row_logits in zip(tokens[rows], logits, strict=True):
                logprobs = row_logits.log_softmax(-1)[:, :size].clamp(min=-BANNED_LOGIT_GAP).cpu()
                is_new = torch.ones_like(logprobs)
                for position, token in enumerate(row.tolist()):
                    is_new[position:, token] = 0
                is_new[0] = 0  # What follows BOS says little, since the model may never have seen one.
                # Centred, so that it matters little which positions an id's mean leaves out.
                sums += ((logprobs - logprobs.median(-1, keepdim=True).values) * is_new).sum(0)
                counts += is_new.sum(0)
        return (sums / counts.clamp(min=1)).double().numpy()

    def _logits(
        self, tokens: Int[Tensor, "row pos"], positions: Int[Tensor, "row n"]
    ) -> Iterator[tuple[Int[np.ndarray, "batch"], Float[Tensor, "batch n vocab"]]]:
        """Run the sequences in batches, and yield each batch's rows with their logits at these positions."""
        adapter, driver = self.adapter, Driver(self.adapter)
        logits_bytes = memory_estimates.logits_bytes(adapter, positions.shape[1])
        lengths = np.full(len(tokens), tokens.shape[1])
        for rows in driver.batches(lengths, lambda length: memory_estimates.run_bytes(adapter, length) + logits_bytes):
            readout = driver.run(tokens[rows], logits=LogitRequest(positions[rows].to(adapter.device))).logits
            assert readout is not None
            yield rows, readout.logits


def _find_known(trials: _Trials, start: _Probe) -> _Probe:
    """Narrow a probe to the ids and the length that the model handles: steps 2 to 4 of the module's docstring."""
    ids = np.array(start.ids)
    prior = _settled_prior(trials, start)
    probe = None
    if (split := _split_at_gap(ids, prior)) and (sides := _trained_side_first(trials, start, *split)):
        known, unknown = sides
        narrowed = replace(start, ids=tuple(known.tolist()))
        if len(known) >= MIN_TOKENS:
            narrowed = trials.best_form(narrowed)
        others = replace(narrowed, ids=tuple(unknown.tolist()))
        if len(unknown) >= _fewest_unknown(ids) and trials.accuracy(others) < _CLEAR_GAIN:
            probe = narrowed
    if probe is None:
        probe = trials.best_form(start)
    if len(probe.ids) < MIN_TOKENS or trials.accuracy(probe) >= _CLEAR_GAIN:
        return probe
    return _try_predicted_ids(trials, start, prior, fallback=probe)


def _settled_prior(trials: _Trials, probe: _Probe) -> Prior:
    """Return the prior of the probe's ids, after input that the model itself finds likely.

    What a model predicts after unknown ids is erratic. So the first round's input is the ids whose embeddings stand
    out most, which are known ones if few are, and each later round's is drawn from the likely ids of the last.
    """
    ids = np.array(probe.ids)
    distances = trials.vocabulary.distances_from_centre[ids]
    farthest = np.argsort(-distances, kind="stable")[:_OUTLIERS]
    outliers = ids[farthest[distances[farthest] >= distances.max() / 2]]
    prior = trials.prior(trials.sample(probe, outliers))[ids]
    for _ in range(_PRIOR_ROUNDS - 1):
        split = _split_at_gap(ids, prior)
        prior = trials.prior(trials.sample(probe, split[0]) if split else trials.sample(probe, ids, prior))[ids]
    return prior


def _split_at_gap(ids: Ids, prior: Prior) -> tuple[Ids, Ids] | None:
    """Return the ids above and below a wide gap in their prior, or None if it has no such gap."""
    order = np.argsort(-prior, kind="stable")
    gaps = -np.diff(prior[order])  # Entry i is the gap below the i + 1 likeliest ids.
    n_above = np.arange(1, len(ids))
    # A model that gives one id all the probability is broken, or barely trained. It does not know just that id.
    allowed = (n_above >= 2) & (len(ids) - n_above >= _fewest_unknown(ids))
    allowed &= _probabilities(prior)[order].cumsum()[:-1] >= np.where(
        n_above < MIN_TOKENS, _MIN_PROBABILITY_OF_FEW, _MIN_KNOWN_PROBABILITY
    )
    widest = int(np.argmax(gaps * allowed))
    above, below = np.split(order, [widest + 1])
    if allowed[widest] and gaps[widest] >= max(_MIN_GAP_NATS, _MIN_GAP_DEVIATIONS * prior[below].std()):
        return np.sort(ids[above]), np.sort(ids[below])
    return None


def _fewest_unknown(ids: Ids) -> int:
    """Return how many ids must be unknown for any to be left out."""
    return max(MIN_TOKENS, ceil(_MIN_UNKNOWN_SHARE * len(ids)))


def _trained_side_first(trials: _Trials, probe: _Probe, above: Ids, below: Ids) -> tuple[Ids, Ids] | None:
    """Return the two sides of a gap in the prior, the trained ids first, or None if it is unclear which those are.

    They are the ids above it, unless each side predicts itself. That happens with tied embeddings, where training moves
    all unseen ids the same way. The trained side is then the one that the model copies. If it copies neither, it is
    the one that keeps far more of its lead in a sequence which opens with an id of the other.
    """

    def lead(side: Ids, other: Ids) -> float:
        prior = trials.prior(trials.sample(replace(probe, first_token=int(other[0])), side))
        return float(np.median(prior[side]) - np.median(prior[other]))

    lead_below = lead(below, above)
    if lead_below <= 0:
        return above, below
    for side, other in ((above, below), (below, above)):
        if len(side) >= MIN_TOKENS and trials.succeeds(trials.best_form(replace(probe, ids=tuple(side.tolist())))):
            return side, other
    lead_above = lead(above, below)
    if lead_above > _FAR_MORE * lead_below:
        return above, below
    return (below, above) if lead_below > _FAR_MORE * lead_above else None


def _try_predicted_ids(trials: _Trials, start: _Probe, prior: Prior, fallback: _Probe) -> _Probe:
    """Return a probe of the ids that the model ever predicts, if it clearly succeeds on that, or else `fallback`."""
    ids = np.array(start.ids)
    once = trials.sample(start, ids, prior)
    twice = torch.cat([once, once[:, 1:]], dim=1)[:, : start.context]
    predicted = np.intersect1d(trials.predictions(twice, _all_positions(twice)), ids)
    if not MIN_TOKENS <= len(predicted) <= len(ids) / 2:
        return fallback
    probe = trials.best_form(replace(start, ids=tuple(predicted.tolist())))
    if not trials.clearly_better(probe, fallback):
        return fallback

    # Those ids are a sample, with strays in it. Now that the model copies, it can be asked about each likely id.
    likeliest = ids[np.argsort(-prior, kind="stable")[: trials.n_tokens // 2]]
    copied = _copied_ids(trials, probe, np.setdiff1d(np.union1d(likeliest, probe.ids), [probe.first_token]))
    if len(copied) < MIN_TOKENS:
        return probe
    complete = trials.best_length(replace(probe, ids=tuple(copied.tolist()), context=start.context))
    return complete if trials.clearly_better(complete, fallback) else probe


def _copied_ids(trials: _Trials, probe: _Probe, ids: Ids) -> Ids:
    """Return those of `ids` that the model predicts, in either of two tries, within a repeat of the probe's ids."""
    sequences = trials.draw(replace(probe, context=min(probe.context, _COPYING_CONTEXT)))
    tried = torch.from_numpy(ids).repeat_interleave(2)
    rows = torch.arange(len(tried)) % len(sequences.tokens)
    tokens = sequences.tokens[rows]
    # An id stands right after the first copy, so that it is the answer at the end of the second.
    tokens[torch.arange(len(tried)), sequences.induction_keys[rows, -1]] = tried
    predicted = trials.predictions(tokens, sequences.lengths[rows, None] - 1)[:, 0]
    return tried[predicted == tried].unique().numpy()


def _probabilities(prior: Prior) -> Float[np.ndarray, "token"]:
    return torch.from_numpy(prior).softmax(0).numpy()


def _all_positions(tokens: Int[Tensor, "row pos"]) -> Int[Tensor, "row pos"]:
    return torch.arange(tokens.shape[1]).repeat(len(tokens), 1)
