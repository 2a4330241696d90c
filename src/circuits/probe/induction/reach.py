"""`circuits.reach`: over what distance a model's induction still works.

A test sequence has a segment of random tokens at its start, then random filler, and the same segment again at its end.
Inside the repeat, two things are measured: how often the model predicts the next token, and each head's induction
score, which is its attention to the token after the earlier occurrence.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import memory, progress
from circuits.errors import as_list, require, require_count, require_seed
from circuits.probe.engine.driver import Driver, Indices
from circuits.probe.engine.known_tokens import probe_vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running import kv_cache_chunks, memory_estimates
from circuits.probe.model.running.open_model import open_model
from circuits.probe.model.running.readout import LogitRequest
from circuits.probe.nodes import Head
from circuits.probe.stats import proportion
from circuits.probe.tasks.generated.repeated_sequences import (
    FAR_SEGMENT,
    count_unscored,
    draw_far_apart,
    random_generator,
)
from circuits.provenance import records_options
from circuits.results import Result, null_to_nan

MIN_LENGTH = 8  # Tokens. A shorter sequence cannot hold two segments and filler.
_FIRST_DEFAULT_LENGTH = 128  # Default lengths start here, or at a quarter of a short context.
_TOKENS_PER_LENGTH = 2048  # By default a length gets as many sequences as make up so many tokens,
_MAX_DEFAULT_SEQUENCES = 8  # but no more than so many.
_HEADS_IN_REPR = 5


@dataclass(frozen=True, eq=False, repr=False)
class Reach(Result):
    """`lengths` has a row for each length: the `distance` between the two copies, the `accuracy`, and `heads`.

    `heads` maps each head to its induction score, which is NaN where the head's sliding window is too short.
    """

    lengths: tuple[dict[str, Any], ...]
    provenance: dict[str, Any]

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        return {"lengths": null_to_nan(content["lengths"])}

    def _strongest(self, count: int) -> list[str]:
        """The heads with the highest induction score at any length."""
        best_scores = {}
        for head in self.lengths[0]["heads"]:
            best_scores[head] = max(np.nan_to_num(row["heads"][head], nan=-1) for row in self.lengths)
        return sorted(best_scores, key=lambda head: -best_scores[head])[:count]

    def _rows(self) -> list[dict[str, Any]]:
        """The rows of `lengths`, with a column for each head."""
        return [{key: row[key] for key in row if key != "heads"} | row["heads"] for row in self.lengths]

    def _summary(self) -> str:
        table = self.to_frame()[["length", "distance", "accuracy", *self._strongest(_HEADS_IN_REPR)]]
        lines = [f"Reach of {self.provenance['model']}", table.round(2).to_string(index=False, na_rep="–")]
        # "slow_paths" has a sentence for each optimisation that the run could not use.
        return "\n".join([*lines, *self.provenance.get("slow_paths", ())])


@records_options
def reach(
    model: ModelLike, lengths: int | Iterable[int] | None = None, *, n_sequences: int | None = None, seed: int = 0
) -> Reach:
    """Measure induction between the start and the end of sequences of growing length.

    Args:
        model: A name, a folder, or a loaded model.
        lengths: The total lengths to test, in tokens. By default they double up to the model's context.
        n_sequences: The number of sequences at each length. By default 8, and fewer for long ones, down to one.
        seed: Draws the sequences.

    Returns:
        `lengths` has a row for each length, with the `distance` between the two copies of the segment, the `accuracy`
        on the second copy with its interval, and under `heads` every head's induction score.

    Caveats:
        The filler is random tokens, so a model may reach farther or less far on real text. One sequence gives no
        interval. Time grows with the square of the length, though memory grows only linearly.

    Example:
        >>> import circuits
        >>> model = circuits.load("toy")
        >>> [(row["distance"], row["accuracy"]) for row in circuits.reach(model, [16, 64]).lengths]
        [(10, 1.0), (42, 1.0)]
    """
    seed = require_seed(seed)
    if n_sequences is not None:
        n_sequences = require_count("the number of sequences", n_sequences, 1, 10_000)
    with open_model(model) as adapter:
        tested_lengths = _checked_lengths(adapter, _default_lengths(adapter) if lengths is None else as_list(lengths))
        _batches(adapter, count=1, length=max(tested_lengths))  # Refuses a length too long for memory, before any run.
        counts = {length: n_sequences or _default_count(length) for length in tested_lengths}

        vocabulary = probe_vocabulary(adapter)  # Only for its ids: the lengths are what is being measured.
        rows = []
        with progress.step("Measuring reach", sum(length * count for length, count in counts.items())) as advance:
            for length, count in counts.items():
                tokens, segment = draw_far_apart(vocabulary, random_generator(seed, "reach", length), count, length)
                rows.append(_measure_length(adapter, tokens, segment, advance))
        first_token = vocabulary.describe_token(vocabulary.first_token)
        settings = {name: value for name, value in vocabulary.settings.items() if name != "probe_context"}
        return Reach(tuple(rows), adapter.provenance(seed=seed, first_token=first_token, **settings))


def _default_lengths(adapter: Adapter) -> list[int]:
    """The model's context, half of that, and so on."""
    shortest = max(MIN_LENGTH, min(_FIRST_DEFAULT_LENGTH, adapter.n_ctx // 4))
    lengths = []
    length = adapter.n_ctx
    while length >= shortest:
        lengths.append(length)
        length //= 2
    return lengths


def _default_count(length: int) -> int:
    return min(_MAX_DEFAULT_SEQUENCES, max(1, _TOKENS_PER_LENGTH // length))


def _checked_lengths(adapter: Adapter, given: Iterable[Any]) -> list[int]:
    """The lengths in ascending order, each once."""
    lengths = [require_count("a length", length, MIN_LENGTH) for length in given]
    require(lengths, "give at least one length")
    for length in lengths:
        require(
            length <= adapter.n_ctx,
            f"a length of {length:,} is past the context of {adapter.name}, which is {adapter.n_ctx:,}",
        )
    return sorted(set(lengths))


def _batches(adapter: Adapter, count: int, length: int) -> Iterator[Indices]:
    """The indices of `count` sequences, in batches that fit in memory. It raises at once if one sequence does not."""
    # Logits are needed only inside the repeat, which has at most this many positions.
    logits_bytes = memory_estimates.logits_bytes(adapter, min(FAR_SEGMENT, length // 3))
    return Driver(adapter).chunked_batches(np.full(count, length), lambda _length, _n_queries: logits_bytes)


@memory.retried_in_smaller_batches
def _measure_length(
    adapter: Adapter, tokens: Int[Tensor, "sequence pos"], segment: int, advance: Callable[[float], None]
) -> dict[str, Any]:
    """The result's row for sequences of one length. `segment` is the length of the repeated segment."""
    count, length = tokens.shape
    accuracies, scores = [], []
    for indices in _batches(adapter, count, length):
        batch_accuracies, batch_scores = measure_batch(adapter, tokens[indices], segment, advance)
        accuracies.append(batch_accuracies)
        scores.append(batch_scores)
    accuracy = proportion(torch.cat(accuracies).numpy())
    mean_scores = torch.cat(scores).numpy().mean(0)
    return {
        "length": length,
        "distance": length - 1 - segment,
        "sequences": count,
        "accuracy": accuracy.value,
        "accuracy_low": accuracy.low,
        "accuracy_high": accuracy.high,
        "heads": {str(Head(*cell)): float(score) for cell, score in np.ndenumerate(mean_scores)},
    }


def measure_batch(
    adapter: Adapter,
    tokens: Int[Tensor, "batch pos"],
    segment: int,
    advance: Callable[[float], None],
    chunk_length: int | None = None,
) -> tuple[Float[Tensor, "batch"], Float[Tensor, "batch layer head"]]:
    """For each sequence, the accuracy on the repeat and every head's induction score.

    A long sequence runs in *chunks* of consecutive positions, each after the earlier ones have filled the KV cache. So
    a pattern has the queries of one chunk, and the keys of all positions so far.
    """
    batch_size, length = tokens.shape
    distance = length - 1 - segment
    skipped = count_unscored(segment)  # A model needs the first tokens of the repeat to see that it is one.
    queries = torch.arange(length - segment + skipped, length)
    keys = queries - distance + 1  # The token after the earlier occurrence, which is also the right prediction.
    hits = torch.zeros(batch_size)
    attention = torch.zeros(batch_size, adapter.n_layers, adapter.n_heads, device=adapter.device)

    def add_attention(
        rows: Int[Tensor, "n"], columns: Int[Tensor, "n"], layer: int, pattern: Float[Tensor, "batch head query key"]
    ) -> None:
        """Add up the cells (rows[i], columns[i]) of the pattern, one for each of the chunk's `n` scored queries."""
        attention[:, layer, : pattern.shape[1]] += pattern[:, :, rows, columns].float().sum(-1)

    for chunk in kv_cache_chunks.chunks(adapter, length, chunk_length):
        in_chunk = (queries >= chunk.positions.start) & (queries < chunk.positions.stop)
        rows = (queries[in_chunk] - chunk.positions.start).to(adapter.device)
        columns = keys[in_chunk].to(adapter.device)
        observers = [
            ((name, layer_index), partial(add_attention, rows, columns, layer_index))
            for name, layer_index in adapter.sites("pattern")
        ]
        request = LogitRequest(rows.expand(batch_size, -1))
        output = Driver(adapter).run(tokens, observers=observers, logits=request, chunk=chunk).logits
        assert output is not None
        hits += (output.logits.argmax(-1).cpu() == tokens[:, keys[in_chunk]]).sum(-1)
        advance(tokens[:, chunk.positions].numel())

    # A score is the mean over the queries whose key lies inside the layer's sliding window, and NaN if there is none.
    n_counted = torch.zeros(adapter.n_layers, adapter.n_heads)
    for index, layer in enumerate(adapter.layers):
        n_counted[index, : layer.n_heads] = layer.window.sees(queries, keys).sum()
    return hits / len(queries), attention.cpu() / n_counted.where(n_counted > 0, torch.nan)
