"""What a model allows. Each fact is tried on a short input, and never looked up by family."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.probe.model import callers
from circuits.probe.model.hooks import hooked, wrapped
from circuits.probe.model.wiring import Wiring

T = TypeVar("T")
# How a run fails when the model, or a hook on it, does not allow what is tried. Lack of memory can look the same.
FAILURES = (RuntimeError, MemoryError, LookupError, TypeError, ValueError, AttributeError)
_remembered: WeakKeyDictionary[object, dict[object, Any]] = WeakKeyDictionary()


def once(trial: Callable[[Wiring], T]) -> Callable[[Wiring], T]:
    """Tried once in each call of an analysis."""

    @wraps(trial)
    def known(wiring: Wiring) -> T:
        if trial not in wiring.known:
            wiring.known[trial] = trial(wiring)
        return wiring.known[trial]

    return known


def remembered(trial: Callable[[Wiring], T]) -> Callable[[Wiring], T]:
    """Also kept for later calls, while the model's structure stays the same and has none of the caller's hooks.

    A failure is not kept: its cause may have been a passing lack of memory.
    """

    @once
    @wraps(trial)
    def known(wiring: Wiring) -> T:
        kept = {} if wiring.watched else _remembered.setdefault(wiring.bridge, {})
        if kept.get((trial, wiring.structure), False) is False:
            kept[trial, wiring.structure] = trial(wiring)
        return kept[trial, wiring.structure]

    return known


def sample_tokens(wiring: Wiring) -> Int[Tensor, "1 pos"]:
    return torch.arange(1, min(8, wiring.n_ctx) + 1)[None] % wiring.d_vocab


def agreeing(wiring: Wiring, a: Float[Tensor, "*any width"], b: Float[Tensor, "*any width"]) -> Bool[Tensor, "*any"]:
    """Equal up to rounding, vector by vector."""
    tolerance = max(1e-4, 8 * torch.finfo(wiring.dtype).eps)
    return (a.float() - b.float()).norm(dim=-1) <= tolerance * a.float().norm(dim=-1) + 1e-6


def agree(wiring: Wiring, a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(agreeing(wiring, a, b).all())


@remembered
def causal(wiring: Wiring) -> bool:
    """Whether a prediction depends only on the tokens up to it, and not on the length or the rest of the batch.

    Rows can then be cut short and grouped freely. A caller's hook that edits "the last position" breaks this.
    """
    tokens = sample_tokens(wiring)
    short = tokens.shape[1] // 2 or 1
    try:
        among = wiring.final_stream(torch.cat([tokens, tokens.flip(1)]))
        return agree(wiring, among[:1, :short], wiring.final_stream(tokens[:, :short]))
    except FAILURES:
        return False


@remembered
def block_returns(wiring: Wiring) -> tuple[int, ...]:
    """The length of the tuple that each block returns; 0 for a bare tensor."""
    outputs: list[Any] = []
    with ExitStack() as stack:
        stack.enter_context(callers.suspended(wiring.bridge))
        for block in wiring.blocks:
            stack.enter_context(hooked(block, outputs.append))
        wiring.run(sample_tokens(wiring))
    return tuple(0 if isinstance(output, Tensor) else len(output) for output in outputs)


def logits_made_of(wiring: Wiring, raw: Float[Tensor, "vocab"], quickly: bool = False) -> Float[Tensor, "vocab"]:
    """What the model makes of this output of its unembedding. `quickly` needs a model that allows the shortcuts."""
    with ExitStack() as stack:
        for layer, returns in enumerate(block_returns(wiring) if quickly else ()):
            stack.enter_context(wiring.skipped(layer, returns))
        stack.enter_context(callers.suspended(wiring.bridge) if wiring.watched else nullcontext())
        stack.enter_context(wrapped(wiring.head, lambda _own, stream: raw.to(stream.device, copy=True)[None, None]))
        first = torch.zeros(1, 1, dtype=torch.long)
        return wiring.run(sample_tokens(wiring), read=first, whole=False)[0, 0].float().cpu()


@once
def plain_logits(wiring: Wiring) -> bool:
    """Whether the logits are the unembedding's output as it is, with no cap or scale after it."""
    large = torch.linspace(-100, 100, wiring.d_vocab)
    return torch.equal(logits_made_of(wiring, large, quickly=True), large)
