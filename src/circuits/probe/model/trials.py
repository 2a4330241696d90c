"""What a model allows. Each fact is tried on a short input, and never looked up by family."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int
from torch import Tensor

from circuits.errors import require
from circuits.probe.model.hooks import hooked, wrapped
from circuits.probe.model.wiring import Wiring

T = TypeVar("T")
NOT_ADDITIVE = (
    "its residual stream is not a plain sum of its layers' outputs (a block normalises or rescales it, or a hook "
    "edits it)"
)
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


def agree(wiring: Wiring, a: Tensor, b: Tensor) -> bool:
    """Equal up to rounding, vector by vector."""
    tolerance = max(1e-4, 8 * torch.finfo(wiring.dtype).eps)
    a, b = a.float(), b.float()
    return a.shape == b.shape and bool(((a - b).norm(dim=-1) <= tolerance * a.norm(dim=-1) + 1e-6).all())


@once
def additive(wiring: Wiring) -> bool:
    """Whether the residual stream is the sum of what `write` and the MLPs add, read as `project` reads it.

    Paths, attributions and folded weights all assume so.
    """
    record, hooks = wiring.recording(wiring.everywhere("resid", "k", "z", "resid_post", *["mlp"] * wiring.has_mlp))
    final = wiring.final_stream(sample_tokens(wiring), hooks)
    pairs = [(final, wiring.normalised(record["resid_post", wiring.n_layers - 1], "final"))]
    for layer in range(wiring.n_layers):
        resid = record["resid", layer]
        added = wiring.write(layer, record["z", layer]) + record.get(("mlp", layer), 0)
        pairs.append((record["resid_post", layer], resid + added))
        pairs.append((record["k", layer].flatten(-2), wiring.project("k", layer, resid)))
    return all(agree(wiring, *pair) for pair in pairs)


def require_additive(wiring: Wiring, purpose: str) -> None:
    require(additive(wiring), f"{purpose} is not possible on {wiring.name}: {NOT_ADDITIVE}")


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
def block_returns(wiring: Wiring) -> int:
    """The length of the tuple that a block returns; 0 for a bare tensor."""
    outputs: list[Any] = []
    with hooked(wiring.blocks[0], outputs.append):
        wiring.run(sample_tokens(wiring)[:, :1])
    return 0 if isinstance(outputs[0], Tensor) else len(outputs[0])


@once
def plain_logits(wiring: Wiring) -> bool:
    """Whether the logits are the unembedding's output as it is, with no cap or scale after it."""
    large = torch.linspace(-100, 100, wiring.d_vocab).to(wiring.device, wiring.dtype)[None, None]
    with ExitStack() as stack:
        returns = block_returns(wiring)
        for layer in range(wiring.n_layers):
            stack.enter_context(wiring.skipped(layer, returns))
        stack.enter_context(wrapped(wiring.head, lambda _own, _stream: large.clone()))
        logits = wiring.run(sample_tokens(wiring)[:, :1], whole=False)
    return torch.equal(logits, large.to(logits))
