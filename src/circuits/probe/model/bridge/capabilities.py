"""Capability checks: what a model allows. Each is tried on a short input, and never looked up by family."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits import memory, torch_modes
from circuits.errors import require
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.pytorch import user_hooks
from circuits.probe.model.pytorch.float32_pass import HALF_PRECISIONS, in_float32
from circuits.probe.model.pytorch.temporary_hooks import output_hook, wrap_forward

T = TypeVar("T")
# How a run fails when the model, or a hook on it, does not allow what is tried.
_MODEL_ERRORS = (RuntimeError, LookupError, TypeError, ValueError, AttributeError)
_LEAST_TOLERANCE = 1e-4  # Of a vector's length.
# Another order of summation rounds differently in every layer, and `_amplified_rounding` disturbs only the input.
_ROUNDING_MARGIN = 30
_GREATEST_TOLERANCE = 0.01  # In float32. A difference above this is a fault, however sensitive the model.
_remembered: WeakKeyDictionary[object, dict[object, Any]] = WeakKeyDictionary()


def once_per_call(trial: Callable[[Adapter], T]) -> Callable[[Adapter], T]:
    """Decorates a check that runs once in each call of an analysis, and without TF32."""

    @wraps(trial)
    def known(adapter: Adapter) -> T:
        if trial not in adapter.cache:
            with torch_modes.full_precision_matmul():
                adapter.cache[trial] = trial(adapter)
        return adapter.cache[trial]

    return known


def once_per_model(trial: Callable[[Adapter], T]) -> Callable[[Adapter], T]:
    """Decorates a check that is also kept for later calls, while the model's structure stays the same.

    Nothing is kept under the caller's hooks, nor after a failure. In 16 bits, a failure gets a second try in float32.
    """

    @once_per_call
    @wraps(trial)
    def known(adapter: Adapter) -> T:
        kept = {} if adapter.has_user_hooks else _remembered.setdefault(adapter.bridge, {})
        key = trial, adapter.structure
        if kept.get(key, False) is False:
            kept[key] = trial(adapter)
        if kept[key] is False and adapter.dtype in HALF_PRECISIONS:
            with in_float32(adapter.modules):
                kept[key] = trial(adapter)
        return kept[key]

    return known


def false_if_the_model_raises(trial: Callable[[Adapter], bool]) -> Callable[[Adapter], bool]:
    """Decorates the check of a faster way to run, which a model may refuse by raising. The plain way is then taken.

    A lack of memory says nothing about the model, and is raised.
    """

    @wraps(trial)
    def tried(adapter: Adapter) -> bool:
        try:
            return trial(adapter)
        except _MODEL_ERRORS as error:
            if memory.is_out_of_memory(error):
                raise
            return False

    return tried


def extend_to_length(adapter: Adapter, length: int) -> None:
    """Makes the checks as long as the prompts, if the caller has hooks: one may act only on late positions."""
    if adapter.has_unknown_hooks and length > adapter.check_length:
        adapter.check_length = length
        adapter.cache.clear()
    require(
        _logits_can_be_picked(adapter),
        "your hook on the unembedding or on the whole model edits the logits by their position, and here they are "
        "computed only where they are read: hook an earlier module, or put the edit in a metric",
    )


@once_per_call
def _logits_can_be_picked(adapter: Adapter) -> bool:
    """Whether the logits of some positions are the same when those alone reach the unembedding."""
    late_modules = (adapter.bridge, adapter.bridge.original_model, *adapter.bridge.unembed.modules())
    if not (any(map(user_hooks.hooks_on, late_modules)) and hooks_edit(adapter)):
        return True
    tokens = sample_tokens(adapter)
    memory.require_room(16 * tokens.shape[1] * adapter.d_vocab, "checking your hook on the logits", adapter.device)
    whole = adapter.run(tokens, read=lambda stream: stream).nan_to_num(neginf=0)
    backwards = torch.arange(tokens.shape[1]).flip(0)
    for positions in (backwards, backwards[:1]):
        picked = adapter.run(tokens, read=positions[None]).nan_to_num(neginf=0)
        if not vectors_agree(adapter, whole[:, positions], picked).all():
            return False
    return True


@once_per_call
def hooks_edit(adapter: Adapter) -> bool:
    """Whether the caller has a hook that does more than look. Such a hook may count positions from the first."""
    if not adapter.has_unknown_hooks or user_hooks.has_global_hooks():
        return adapter.has_unknown_hooks
    with user_hooks.noting_edits(adapter.bridge) as editing:
        adapter.run(sample_tokens(adapter))
    return bool(editing)


def sample_tokens(adapter: Adapter) -> Int[Tensor, "1 pos"]:
    return torch.arange(1, min(adapter.check_length, adapter.n_ctx) + 1)[None] % adapter.d_vocab


def vectors_agree(
    adapter: Adapter, a: Float[Tensor, "*any width"], b: Float[Tensor, "*any width"], tolerance: float = 0.0
) -> Bool[Tensor, "*any"]:
    """Which vectors are equal up to the rounding of a few operations, or up to this share of their length."""
    tolerance = max(tolerance, _LEAST_TOLERANCE, 8 * torch.finfo(adapter.dtype).eps, 16 * _product_error(adapter))
    return (a.float() - b.float()).norm(dim=-1) <= tolerance * a.float().norm(dim=-1) + 1e-6


def outputs_agree(adapter: Adapter, a: Tensor, b: Tensor) -> bool:
    """Whether two outputs of the whole model are equal up to rounding, which a deep model can amplify."""
    if a.shape != b.shape:
        return False
    if vectors_agree(adapter, a, b).all():
        return True
    tolerance = min(_GREATEST_TOLERANCE, _ROUNDING_MARGIN * _amplified_rounding(adapter))
    return bool(vectors_agree(adapter, a, b, tolerance).all())


@once_per_call
def _product_error(adapter: Adapter) -> float:
    return torch_modes.matmul_error(adapter.device)


@once_per_call
def _amplified_rounding(adapter: Adapter) -> float:
    """How far the final residual stream moves, as a share of its length, when the embeddings' last bits change."""
    tokens, generator = sample_tokens(adapter), torch.Generator().manual_seed(0)

    def disturb(embedding: Tensor) -> Tensor:
        noise = torch.finfo(torch.float32).eps * torch.randn(embedding.shape, generator=generator)
        return embedding + embedding * noise.to(embedding)

    with user_hooks.suspended(adapter.bridge), output_hook(adapter.bridge.embed, disturb):
        first, *others = (adapter.final_stream(tokens).float() for _ in range(4))
    moved = (torch.stack(others) - first).norm(dim=-1) / first.norm(dim=-1)
    return float(moved.nan_to_num().max())


@once_per_model
@false_if_the_model_raises
def is_causal(adapter: Adapter) -> bool:
    """Whether a prediction depends only on the tokens up to it, and not on the length or the rest of the batch.

    Rows can then be cut short and grouped freely. A caller's hook that edits "the last position" breaks this.
    """
    tokens = sample_tokens(adapter)
    if adapter.rope_switch and tokens.shape[1] > adapter.rope_switch:  # Rows on either side never share a batch.
        tokens = tokens[:, : adapter.rope_switch]
    short = tokens.shape[1] // 2 or 1
    among = adapter.final_stream(torch.cat([tokens, tokens.flip(1)]))
    return outputs_agree(adapter, among[:1, :short], adapter.final_stream(tokens[:, :short]))


@once_per_model
def block_output_lengths(adapter: Adapter) -> tuple[int, ...]:
    """The length of the tuple that each block returns; 0 for a bare tensor."""
    outputs: list[Any] = []
    with ExitStack() as stack:
        stack.enter_context(user_hooks.suspended(adapter.bridge))
        for block in adapter.blocks:
            stack.enter_context(output_hook(block, outputs.append))
        adapter.run(sample_tokens(adapter))
    return tuple(0 if isinstance(output, Tensor) else len(output) for output in outputs)


def final_logits_for(adapter: Adapter, raw: Float[Tensor, "vocab"], quickly: bool = False) -> Float[Tensor, "vocab"]:
    """What the model makes of this output of its unembedding. `quickly` needs a model that allows the shortcuts."""
    with ExitStack() as stack:
        for layer, returns in enumerate(block_output_lengths(adapter) if quickly else ()):
            stack.enter_context(adapter.skipping_block(layer, returns))
        stack.enter_context(user_hooks.suspended(adapter.bridge) if adapter.has_user_hooks else nullcontext())
        stack.enter_context(
            wrap_forward(adapter.unembedding, lambda _own, stream: raw.to(stream.device, copy=True)[None, None])
        )
        first = torch.zeros(1, 1, dtype=torch.long)
        return adapter.run(sample_tokens(adapter), read=first, check_layers=False)[0, 0].float().cpu()


@once_per_call
def logits_are_uncapped(adapter: Adapter) -> bool:
    """Whether the logits are the unembedding's output as it is, with no cap or scale after it."""
    large = torch.linspace(-100, 100, adapter.d_vocab)
    return torch.equal(final_logits_for(adapter, large, quickly=True), large)
