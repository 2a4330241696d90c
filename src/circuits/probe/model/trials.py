"""Capability checks: what a model allows. Each is tried on a short input, and never looked up by family."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits import memory, modes
from circuits.errors import require
from circuits.probe.model import callers
from circuits.probe.model.hooks import hooked, wrapped
from circuits.probe.model.precision import NARROW, in_float32
from circuits.probe.model.wiring import Wiring

T = TypeVar("T")
# How a run fails when the model, or a hook on it, does not allow what is tried.
_MODEL_ERRORS = (RuntimeError, LookupError, TypeError, ValueError, AttributeError)
_LEAST_TOLERANCE = 1e-4  # Of a vector's length.
# Another order of summation rounds differently in every layer, and `_amplified_rounding` disturbs only the input.
_ROUNDING_MARGIN = 30
_GREATEST_TOLERANCE = 0.01  # In float32. A difference above this is a fault, however sensitive the model.
_remembered: WeakKeyDictionary[object, dict[object, Any]] = WeakKeyDictionary()


def once(trial: Callable[[Wiring], T]) -> Callable[[Wiring], T]:
    """Decorates a check that runs once in each call of an analysis, and without TF32."""

    @wraps(trial)
    def known(wiring: Wiring) -> T:
        if trial not in wiring.known:
            with modes.full_products():
                wiring.known[trial] = trial(wiring)
        return wiring.known[trial]

    return known


def remembered(trial: Callable[[Wiring], T]) -> Callable[[Wiring], T]:
    """Decorates a check that is also kept for later calls, while the model's structure stays the same.

    Nothing is kept under the caller's hooks, nor after a failure. In 16 bits, a failure gets a second try in float32.
    """

    @once
    @wraps(trial)
    def known(wiring: Wiring) -> T:
        kept = {} if wiring.watched else _remembered.setdefault(wiring.bridge, {})
        key = trial, wiring.structure
        if kept.get(key, False) is False:
            kept[key] = trial(wiring)
        if kept[key] is False and wiring.dtype in NARROW:
            with in_float32(wiring.modules):
                kept[key] = trial(wiring)
        return kept[key]

    return known


def false_if_the_model_raises(trial: Callable[[Wiring], bool]) -> Callable[[Wiring], bool]:
    """Decorates the check of a faster way to run, which a model may refuse by raising. The plain way is then taken.

    A lack of memory says nothing about the model, and is raised.
    """

    @wraps(trial)
    def tried(wiring: Wiring) -> bool:
        try:
            return trial(wiring)
        except _MODEL_ERRORS as error:
            if memory.ran_out(error):
                raise
            return False

    return tried


def cover(wiring: Wiring, length: int) -> None:
    """Makes the checks as long as the prompts, if the caller has hooks: one may act only on late positions."""
    if wiring.has_unknown_hooks and length > wiring.trial_length:
        wiring.trial_length = length
        wiring.known.clear()
    require(
        _logits_can_be_picked(wiring),
        "your hook on the unembedding or on the whole model edits the logits by their position, and here they are "
        "computed only where they are read: hook an earlier module, or put the edit in a metric",
    )


@once
def _logits_can_be_picked(wiring: Wiring) -> bool:
    """Whether the logits of some positions are the same when those alone reach the unembedding."""
    late_modules = (wiring.bridge, wiring.bridge.original_model, *wiring.bridge.unembed.modules())
    if not (any(map(callers.hooks_on, late_modules)) and hooks_edit(wiring)):
        return True
    tokens = sample_tokens(wiring)
    memory.require_room(16 * tokens.shape[1] * wiring.d_vocab, "checking your hook on the logits", wiring.device)
    whole = wiring.run(tokens, read=lambda stream: stream).nan_to_num(neginf=0)
    backwards = torch.arange(tokens.shape[1]).flip(0)
    for positions in (backwards, backwards[:1]):
        picked = wiring.run(tokens, read=positions[None]).nan_to_num(neginf=0)
        if not agreeing(wiring, whole[:, positions], picked).all():
            return False
    return True


@once
def hooks_edit(wiring: Wiring) -> bool:
    """Whether the caller has a hook that does more than look. Such a hook may count positions from the first."""
    if not wiring.has_unknown_hooks or callers.has_global_hooks():
        return wiring.has_unknown_hooks
    with callers.noting_edits(wiring.bridge) as editing:
        wiring.run(sample_tokens(wiring))
    return bool(editing)


def sample_tokens(wiring: Wiring) -> Int[Tensor, "1 pos"]:
    return torch.arange(1, min(wiring.trial_length, wiring.n_ctx) + 1)[None] % wiring.d_vocab


def agreeing(
    wiring: Wiring, a: Float[Tensor, "*any width"], b: Float[Tensor, "*any width"], tolerance: float = 0.0
) -> Bool[Tensor, "*any"]:
    """Which vectors are equal up to the rounding of a few operations, or up to this share of their length."""
    tolerance = max(tolerance, _LEAST_TOLERANCE, 8 * torch.finfo(wiring.dtype).eps, 16 * _product_error(wiring))
    return (a.float() - b.float()).norm(dim=-1) <= tolerance * a.float().norm(dim=-1) + 1e-6


def agree(wiring: Wiring, a: Tensor, b: Tensor) -> bool:
    """Whether two outputs of the whole model are equal up to rounding, which a deep model can amplify."""
    if a.shape != b.shape:
        return False
    if agreeing(wiring, a, b).all():
        return True
    tolerance = min(_GREATEST_TOLERANCE, _ROUNDING_MARGIN * _amplified_rounding(wiring))
    return bool(agreeing(wiring, a, b, tolerance).all())


@once
def _product_error(wiring: Wiring) -> float:
    return modes.rounding_of_products(wiring.device)


@once
def _amplified_rounding(wiring: Wiring) -> float:
    """How far the final residual stream moves, as a share of its length, when the embeddings' last bits change."""
    tokens, generator = sample_tokens(wiring), torch.Generator().manual_seed(0)

    def disturb(embedding: Tensor) -> Tensor:
        noise = torch.finfo(torch.float32).eps * torch.randn(embedding.shape, generator=generator)
        return embedding + embedding * noise.to(embedding)

    with callers.suspended(wiring.bridge), hooked(wiring.bridge.embed, disturb):
        first, *others = (wiring.final_stream(tokens).float() for _ in range(4))
    moved = (torch.stack(others) - first).norm(dim=-1) / first.norm(dim=-1)
    return float(moved.nan_to_num().max())


@remembered
@false_if_the_model_raises
def causal(wiring: Wiring) -> bool:
    """Whether a prediction depends only on the tokens up to it, and not on the length or the rest of the batch.

    Rows can then be cut short and grouped freely. A caller's hook that edits "the last position" breaks this.
    """
    tokens = sample_tokens(wiring)
    if wiring.rope_switch and tokens.shape[1] > wiring.rope_switch:  # Rows on either side never share a batch.
        tokens = tokens[:, : wiring.rope_switch]
    short = tokens.shape[1] // 2 or 1
    among = wiring.final_stream(torch.cat([tokens, tokens.flip(1)]))
    return agree(wiring, among[:1, :short], wiring.final_stream(tokens[:, :short]))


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
