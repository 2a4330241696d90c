"""Capability checks: short runs that test whether a model has a property on which an analysis relies.

For example: is it causal, do the user's hooks edit activations, are its logits capped? A property is always tested,
and never looked up by the model's family, since a hook or a changed config can break it in any family.

A check is a function of an `Adapter`, this package's wrapper of a TransformerLens model (`adapter.bridge`) for one call
of an analysis. `adapter.has_user_hooks` counts the hooks of `circuits.ablated`, and `has_unknown_hooks` does not.

This file has the decorators that cache checks, the comparisons up to rounding that checks use, and the general checks.
"""

from collections.abc import Callable
from contextlib import ExitStack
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
# How a run fails when the model, or a hook on it, does not support what is tried.
_MODEL_ERRORS = (RuntimeError, LookupError, TypeError, ValueError, AttributeError)

# Tolerances are fractions of a vector's norm.
_MIN_TOLERANCE = 1e-4  # A difference below this always counts as rounding.
_MAX_AMPLIFIED_TOLERANCE = 0.01  # In float32, a difference above this is a fault, however sensitive the model.
_EPSILON_MARGIN = 8  # Times the dtype's epsilon, for the rounding of a few operations.
_MATMUL_MARGIN = 16  # Times the error of one matrix product on the device, which is large under TF32.
# Times `_amplified_rounding`. That measures noise in the embeddings alone, whereas two equivalent runs that sum in
# different orders are rounded differently in every layer.
_AMPLIFICATION_MARGIN = 30
_NORM_FLOOR = 1e-6  # An absolute tolerance, for vectors near zero.

_PERTURBED_RUNS = 4  # One run to compare with, and three that are compared with it.
_BYTES_PER_LOGIT = 16  # Room for four float32 copies of the logits, while two sets are compared.

# For each bridge, the results of `once_per_model` checks, by the check and the hash of the model's structure.
_results_by_bridge: WeakKeyDictionary[object, dict[object, Any]] = WeakKeyDictionary()


# Decorators for checks


def once_per_call(check: Callable[[Adapter], T]) -> Callable[[Adapter], T]:
    """Decorate a check so that it runs once in each call of an analysis, and with TF32 switched off."""

    @wraps(check)
    def cached_check(adapter: Adapter) -> T:
        if check not in adapter.cache:
            with torch_modes.full_precision_matmul():
                adapter.cache[check] = check(adapter)
        return adapter.cache[check]

    return cached_check


def once_per_model(check: Callable[[Adapter], T]) -> Callable[[Adapter], T]:
    """Decorate a check as `once_per_call` does, and also reuse its result until the model's structure changes.

    A result of False is not reused, nor is any result while the model runs a hook or a `forward` of the user's, which
    can change without a trace. A 16-bit model that fails is checked again in float32, in case rounding was the cause.
    """

    @once_per_call
    @wraps(check)
    def cached_check(adapter: Adapter) -> T:
        runs_user_code = adapter.has_user_hooks or adapter.has_user_forwards
        results = {} if runs_user_code else _results_by_bridge.setdefault(adapter.bridge, {})
        key = (check, adapter.structure)
        if key not in results or results[key] is False:
            results[key] = check(adapter)
        if results[key] is False and adapter.dtype in HALF_PRECISIONS:
            with in_float32(adapter.modules):
                results[key] = check(adapter)
        return results[key]

    return cached_check


def false_if_the_model_raises(check: Callable[[Adapter], bool]) -> Callable[[Adapter], bool]:
    """Decorate a check so that an error in the model counts as False: the optimisation that it guards is not used.

    Running out of memory says nothing about the model, and is still raised.
    """

    @wraps(check)
    def guarded_check(adapter: Adapter) -> bool:
        try:
            return check(adapter)
        except _MODEL_ERRORS as error:
            if memory.is_out_of_memory(error):
                raise
            return False

    return guarded_check


# The input of checks


def sample_tokens(adapter: Adapter) -> Int[Tensor, "1 pos"]:
    """Return the input that checks run on: the token ids 1, 2, 3 and so on."""
    length = min(adapter.check_length, adapter.n_ctx)
    return torch.arange(1, length + 1)[None] % adapter.d_vocab


def prepare_checks_for_length(adapter: Adapter, length: int) -> None:
    """Prepare the checks for prompts of this length, and refuse a hook that edits the logits by their position.

    If the user has written hooks, checks run on at least `length` tokens from now on, since a hook may act on late
    positions only.
    """
    if adapter.has_unknown_hooks and length > adapter.check_length:
        adapter.check_length = length
        adapter.cache.clear()
    require(
        _can_unembed_selected_positions(adapter),
        "your hook on the unembedding or on the whole model edits the logits by their position, and here they are "
        "computed only where they are read: hook an earlier module, or put the edit in a metric",
    )


# Equality up to rounding


def vectors_agree(
    adapter: Adapter, a: Float[Tensor, "*any width"], b: Float[Tensor, "*any width"], tolerance: float = 0.0
) -> Bool[Tensor, "*any"]:
    """Return which vectors of `a` and `b` are equal, up to the rounding of a few operations in the model's dtype.

    `tolerance` allows a larger difference, as a fraction of the norm of the vector in `a`.
    """
    tolerance = max(
        tolerance,
        _MIN_TOLERANCE,
        _EPSILON_MARGIN * torch.finfo(adapter.dtype).eps,
        _MATMUL_MARGIN * _matmul_error(adapter),
    )
    return (a.float() - b.float()).norm(dim=-1) <= tolerance * a.float().norm(dim=-1) + _NORM_FLOOR


def outputs_agree(adapter: Adapter, a: Float[Tensor, "..."], b: Float[Tensor, "..."]) -> bool:
    """Return whether two outputs of the whole model are equal up to rounding, which a deep model can amplify."""
    if a.shape != b.shape:
        return False
    if vectors_agree(adapter, a, b).all():
        return True
    tolerance = min(_MAX_AMPLIFIED_TOLERANCE, _AMPLIFICATION_MARGIN * _amplified_rounding(adapter))
    return bool(vectors_agree(adapter, a, b, tolerance).all())


@once_per_call
def _matmul_error(adapter: Adapter) -> float:
    """Return the relative error of a float32 matrix product on the model's device."""
    return torch_modes.matmul_error(adapter.device)


@once_per_call
def _amplified_rounding(adapter: Adapter) -> float:
    """Return the largest relative change in the final residual stream when the embeddings' last bits change."""
    tokens = sample_tokens(adapter)
    generator = torch.Generator().manual_seed(0)

    def perturb(embedding: Tensor) -> Tensor:
        noise = torch.finfo(torch.float32).eps * torch.randn(embedding.shape, generator=generator)
        return embedding + embedding * noise.to(embedding)

    with user_hooks.suspended(adapter.bridge), output_hook(adapter.bridge.embed, perturb):
        first_run, *other_runs = [adapter.final_stream(tokens).float() for _ in range(_PERTURBED_RUNS)]
    relative_change = (torch.stack(other_runs) - first_run).norm(dim=-1) / first_run.norm(dim=-1)
    return float(relative_change.nan_to_num().max())


# Checks of the user's hooks


@once_per_call
def user_hooks_edit(adapter: Adapter) -> bool:
    """Return whether the user has a hook that changes activations, and does not only read them.

    Such a hook may count positions from the first token, so the model must run on whole sequences, not on parts.
    """
    if not adapter.has_unknown_hooks:
        return False
    if adapter.added_vectors or user_hooks.has_global_hooks():  # Global hooks are not watched, and taken to edit.
        return True
    with user_hooks.recording_edits(adapter.bridge) as editing_hooks:
        adapter.run(sample_tokens(adapter))
    return bool(editing_hooks)


@once_per_call
def _can_unembed_selected_positions(adapter: Adapter) -> bool:
    """Return whether a position's logits stay the same when only some positions reach the unembedding.

    Only a user's hook that sees the logits can break this.
    """
    modules_that_see_logits = (adapter.bridge, adapter.bridge.original_model, *adapter.bridge.unembed.modules())
    if not any(user_hooks.hooks_on(module) for module in modules_that_see_logits) or not user_hooks_edit(adapter):
        return True
    tokens = sample_tokens(adapter)
    length = tokens.shape[1]
    memory.require_room(_BYTES_PER_LOGIT * length * adapter.d_vocab, "checking your hook on the logits", adapter.device)
    # `read` selects what is unembedded: first the whole residual stream, and then only the given positions.
    all_logits = adapter.run(tokens, read=lambda resid: resid).nan_to_num(neginf=0)
    reversed_positions = torch.arange(length).flip(0)
    last_position = reversed_positions[:1]
    for positions in (reversed_positions, last_position):
        selected_logits = adapter.run(tokens, read=positions[None]).nan_to_num(neginf=0)
        if not vectors_agree(adapter, all_logits[:, positions], selected_logits).all():
            return False
    return True


# Checks of the model


@once_per_model
@false_if_the_model_raises
def is_causal(adapter: Adapter) -> bool:
    """Return whether a prediction depends only on the tokens up to it, and not on the length or the rest of the batch.

    Sequences can then be truncated and batched freely. A user's hook that edits "the last position" breaks this.
    """
    if adapter.added_vectors:  # A short vector could pass for rounding.
        return False
    tokens = sample_tokens(adapter)
    # LongRoPE changes its frequencies at all positions once a batch passes this length. Analyses never batch shorter
    # sequences with longer ones, so the check stays within that length.
    if adapter.longrope_switch_length and tokens.shape[1] > adapter.longrope_switch_length:
        tokens = tokens[:, : adapter.longrope_switch_length]
    prefix_length = max(1, tokens.shape[1] // 2)
    in_batch = adapter.final_stream(torch.cat([tokens, tokens.flip(1)]))
    prefix_alone = adapter.final_stream(tokens[:, :prefix_length])
    return outputs_agree(adapter, in_batch[:1, :prefix_length], prefix_alone)


@once_per_model
def block_output_lengths(adapter: Adapter) -> tuple[int, ...]:
    """Return the length of the tuple that each block returns, or 0 for a block that returns a bare tensor."""
    outputs: list[Any] = []
    with ExitStack() as stack:
        stack.enter_context(user_hooks.suspended(adapter.bridge))
        for block in adapter.blocks:
            stack.enter_context(output_hook(block, outputs.append))
        adapter.run(sample_tokens(adapter))
    return tuple(0 if isinstance(output, Tensor) else len(output) for output in outputs)


def final_logits_for(
    adapter: Adapter, raw_logits: Float[Tensor, "vocab"], skip_blocks: bool = False
) -> Float[Tensor, "vocab"]:
    """Return the model's logits if its unembedding gave `raw_logits`. The two differ if the model scales or caps.

    `skip_blocks` saves time by making each block pass its input on. Use it only if the model is known to run that way.
    """

    def fixed_unembedding(_forward: Any, resid: Tensor) -> Float[Tensor, "1 1 vocab"]:
        return raw_logits.to(resid.device, copy=True)[None, None]

    with ExitStack() as stack:
        if skip_blocks:
            for layer, output_length in enumerate(block_output_lengths(adapter)):
                stack.enter_context(adapter.skipping_block(layer, returns=output_length))
        if adapter.has_user_hooks:
            stack.enter_context(user_hooks.suspended(adapter.bridge))
        stack.enter_context(wrap_forward(adapter.unembedding, fixed_unembedding))
        first_position = torch.zeros(1, 1, dtype=torch.long)
        logits = adapter.run(sample_tokens(adapter), read=first_position, check_layers=False)
    return logits[0, 0].float().cpu()


@once_per_call
def logits_are_uncapped(adapter: Adapter) -> bool:
    """Return whether the logits are the unembedding's output as it is, with no soft cap or scale after it."""
    large_logits = torch.linspace(-100, 100, adapter.d_vocab)
    return torch.equal(final_logits_for(adapter, large_logits, skip_blocks=True), large_logits)
