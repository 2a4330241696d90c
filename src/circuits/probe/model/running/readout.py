"""Running a model for just the logits that a metric needs.

The full [batch, pos, vocab] logits are often the largest tensor of a run, and a metric reads few of them. Only the
requested positions are ever unembedded. With `fast`, and an unembedding that is a plain matrix, more is saved:

- For the logits of a few tokens, only those tokens' rows of the unembedding are used.
- For log-probabilities or the argmax, which depend on all logits, a CPU goes through the vocabulary in chunks that fit
  in its cache.

In shapes, `n` counts the positions read in each sequence, and `column` the tokens whose logits are needed at each.
`check_layers` says whether every layer's activations are checked for NaN, or only the logits. A hook comes with its
site: the name of an activation and its layer, such as `("z", 3)`.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.probe.model.anatomy import weight_matrices
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter, Site
from circuits.probe.model.pytorch.finite import FiniteCheck
from circuits.probe.model.pytorch.temporary_hooks import Hook, wrap_forward

POSITIONS_AT_ONCE = 128  # Positions of each sequence whose full logits `logprobs` holds at once, to bound its memory.
_LOGITS_PER_CHUNK = 1_000_000  # About as many numbers as a CPU keeps in its cache while it reduces them.
_MIN_TOKENS_PER_CHUNK = 256  # So that a large batch does not cut the vocabulary into very many small products.


@dataclass(frozen=True)
class LogitRequest:
    """The logits that a metric needs.

    Attributes:
        positions: The positions to read in each sequence.
        token_ids: The token ids whose logits are needed at each of those positions. None means the whole vocabulary.
        normalised: Whether to give the log-probabilities of `token_ids` in place of their logits.
        top: Whether to give the most likely token too.
    """

    positions: Int[Tensor, "batch n"]
    token_ids: Int[Tensor, "batch n column"] | None = None
    normalised: bool = False
    top: bool = False

    def repeated(self, copies: int) -> "LogitRequest":
        """Return the request for a batch that holds several copies of this one, one after the other."""
        token_ids = None if self.token_ids is None else self.token_ids.repeat(copies, 1, 1)
        return replace(self, positions=self.positions.repeat(copies, 1), token_ids=token_ids)


@dataclass(frozen=True)
class Readout:
    """The answer to a `LogitRequest`: logits or log-probabilities, and the most likely token if it was requested."""

    logits: Float[Tensor, "batch n column"]
    top: Int[Tensor, "batch n"] | None = None

    def rows(self, rows: slice) -> "Readout":
        """Return the readout of some sequences of the batch."""
        return Readout(self.logits[rows], None if self.top is None else self.top[rows])


def read(
    adapter: Adapter,
    tokens: Int[Tensor, "batch pos"],
    hooks: Iterable[tuple[Site, Hook]],
    request: LogitRequest,
    fast: bool = False,
    check_layers: bool = True,
    cache: Any = None,
) -> Readout:
    """Run the model with hooks, and return the requested logits in at least 32 bits. `cache` is a KV cache."""
    if fast and request.token_ids is not None and can_select_columns(adapter):
        # These two are cached. Reading them may call the unembedding, so it is done before its `forward` is replaced.
        weight_matrices.unembedding(adapter)
        weight_matrices.logit_bias(adapter)
        if not (request.normalised or request.top):
            # The rest of the forward pass still runs, so the model's cap or scale on its logits applies to these.
            with wrap_forward(adapter.unembedding, partial(_unembed_columns, adapter, request.token_ids)):
                logits = adapter.run(tokens, hooks, read=request.positions, cache=cache, check_layers=check_layers)
            return Readout(_at_least_float32(logits))
        if _can_chunk_vocabulary(adapter):
            stream = adapter.final_stream(tokens, hooks, check_layers=check_layers, cache=cache)
            return _read_in_chunks(adapter, stream.take_along_dim(request.positions[..., None], dim=1), request)
    logits = _at_least_float32(adapter.run(tokens, hooks, request.positions, cache=cache, check_layers=check_layers))
    return select_logits(logits, request)


def logprobs(
    adapter: Adapter, stream: Float[Tensor, "batch pos d_model"], answers: Int[Tensor, "batch pos"], fast: bool
) -> Float[Tensor, "batch pos"]:
    """Return the log-probability of the answer at each position, from the unembedding's input in a finished run."""
    if not answers.numel():
        return stream.new_zeros(answers.shape, dtype=torch.float32)
    if fast and can_select_columns(adapter) and _can_chunk_vocabulary(adapter):
        # `_read_in_chunks` reads every position of the stream that it is given, so `positions` is only a placeholder.
        request = LogitRequest(positions=answers, token_ids=answers[..., None], normalised=True)
        return _read_in_chunks(adapter, stream, request).logits[..., 0]

    # Any cap or scale on the logits is in the model's forward pass. So the model runs on one arbitrary token, and its
    # unembedding is handed a chunk of the stream in place of that token's.
    any_token = answers[:, :1]
    chunk_logprobs = []
    with ExitStack() as stack:
        if fast:  # The blocks' work on that token is never read.
            for layer, output_length in enumerate(capabilities.block_output_lengths(adapter)):
                stack.enter_context(adapter.skipping_block(layer, output_length))
        for chunk, chunk_answers in zip(
            stream.split(POSITIONS_AT_ONCE, 1), answers.split(POSITIONS_AT_ONCE, 1), strict=True
        ):
            logits = adapter.run(any_token, read=partial(_substitute, chunk), check_layers=False)
            chunk_logprobs.append(
                _at_least_float32(logits).log_softmax(-1).gather(-1, chunk_answers[..., None])[..., 0]
            )
            del logits  # Before the next chunk's are computed.
    return torch.cat(chunk_logprobs, 1)


def select_logits(logits: Float[Tensor, "batch n vocab"], request: LogitRequest) -> Readout:
    """Answer a request from the full logits at its positions."""
    top = logits.argmax(-1) if request.top else None
    if request.token_ids is None:
        return Readout(logits, top)
    if request.normalised:
        logits = logits.log_softmax(-1)
    return Readout(logits.gather(-1, request.token_ids), top)


def can_select_columns(adapter: Adapter) -> bool:
    """Say whether the unembedding is a plain matrix, so that some tokens' logits can be computed without the rest."""
    return type(adapter.unembedding) is torch.nn.Linear


def _can_chunk_vocabulary(adapter: Adapter) -> bool:
    """Say whether `_read_in_chunks` applies. It is for a CPU, allows no gradients, and would skip a logit soft cap."""
    on_cpu = weight_matrices.unembedding(adapter).device.type == adapter.device.type == "cpu"
    return on_cpu and not torch.is_grad_enabled() and capabilities.logits_are_uncapped(adapter)


def _at_least_float32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _substitute(replacement: Tensor, activation: Tensor) -> Tensor:
    return replacement.to(activation.device)


def _unembed_columns(
    adapter: Adapter, columns: Int[Tensor, "batch n column"], _forward: object, stream: Float[Tensor, "batch n d_model"]
) -> Float[Tensor, "batch n column"]:
    """Stand in for the unembedding's `forward`, and compute the logits of the tokens `columns` only."""
    weight = weight_matrices.unembedding(adapter)
    bias = weight_matrices.logit_bias(adapter)
    columns = columns.to(weight.device)
    logits = (weight[columns] @ stream.to(weight.device)[..., None])[..., 0]
    return logits if bias is None else logits + bias.to(weight.device)[columns]


def _read_in_chunks(adapter: Adapter, stream: Float[Tensor, "batch n d_model"], request: LogitRequest) -> Readout:
    """Answer a request one chunk of the vocabulary at a time, so that all logits are never held at once.

    Each chunk leaves its maximum logit and its Σ exp(logit − maximum), from which the softmax's denominator follows.
    """
    assert request.token_ids is not None
    inputs = stream.flatten(0, 1).T  # [d_model, position]
    columns = request.token_ids.flatten(0, 1).T  # [column, position]
    unembedding = weight_matrices.unembedding(adapter)
    bias = weight_matrices.logit_bias(adapter)
    chunk_size = max(_MIN_TOKENS_PER_CHUNK, _LOGITS_PER_CHUNK // inputs.shape[1])

    selected = _at_least_float32(inputs.new_zeros(columns.shape))
    chunk_maxima = []
    chunk_sums = []
    chunk_argmaxes = []
    for start in range(0, len(unembedding), chunk_size):
        chunk = slice(start, start + chunk_size)
        if bias is None:
            logits = _at_least_float32(unembedding[chunk] @ inputs)
        else:
            logits = _at_least_float32(torch.addmm(bias[chunk, None], unembedding[chunk], inputs))
        # A token of a later chunk gets a wrong value here, which its chunk then overwrites.
        selected = logits.gather(0, (columns - start).clamp(0, len(logits) - 1)).where(columns >= start, selected)
        if request.top:
            maximum, argmax = logits.max(0)
            chunk_argmaxes.append(argmax + start)
        else:
            maximum = logits.amax(0)
        maximum = maximum.clamp(min=torch.finfo(maximum.dtype).min)  # A chunk of banned tokens would give −∞ − −∞.
        chunk_maxima.append(maximum)
        chunk_sums.append(logits.sub_(maximum).exp_().sum(0))

    maxima = torch.stack(chunk_maxima)
    maximum, best_chunk = maxima.max(0)
    log_sum = (torch.stack(chunk_sums) * (maxima - maximum).exp()).sum(0).log()
    check = FiniteCheck()
    check.add("a logit", log_sum)
    check.require_finite("the numbers overflow in this dtype")

    if request.normalised:
        selected = selected - maximum - log_sum
    top = None
    if request.top:
        top = torch.stack(chunk_argmaxes).gather(0, best_chunk[None]).view(stream.shape[:2])
    return Readout(selected.T.reshape(request.token_ids.shape), top)
