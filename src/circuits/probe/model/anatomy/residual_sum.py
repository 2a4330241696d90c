"""Whether the residual stream is a sum of what the layers write, and with which multipliers.

Paths, attributions and folded weights all assume so. It is measured on a short input: with every branch of a block
held fixed, a nudge to its input, or to what its attention or MLP wrote, must reach its output as a multiple of itself.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import isnan, prod
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site
from circuits.probe.model.pytorch import user_hooks
from circuits.probe.model.pytorch.temporary_hooks import Hook, output_hook

NOT_ADDITIVE = (
    "its residual stream is not a plain sum of its layers' outputs (a block normalises or rescales it, or a hook "
    "edits it)"
)
_NUDGED = {"resid": 1, "attn_out": 2, "mlp": 3}  # Which copy of the input is nudged where. The first is not.
_COPIES = 4


@dataclass(frozen=True)
class Multipliers:
    """By layer: on the stream through it, and on what its attention reads. An MLP that is missing from `written`
    adds no multiple of its output; one missing from `mlp_read` reads no multiple of the stream."""

    carried: list[float]
    read: dict[int, float]
    written: dict[Site, float]  # From "z" (as `Adapter.write` gives it) or "mlp" to the layer's output.
    mlp_read: dict[Site, float]  # From "resid" and "z" to the input of the same layer's MLP.
    behind_norm: set[int]  # The MLP shares the attention's norm, and its input is taken after that.
    final: float | None  # Between the last norm and the unembedding; None if more than a multiplier lies there.

    def between(self, sender: Site, receiver: Site | None = None) -> float:
        """From a node's output to the stream at "resid" or "mlp_in" of a layer; by default, to the last norm."""
        site, layer = receiver or ("resid", len(self.carried))
        if site == "mlp_in" and sender == ("z", layer):
            return self.mlp_read[sender]
        own, first = (1.0, sender[1]) if sender[0] == "resid" else (self.written[sender], sender[1] + 1)
        return own * prod(self.carried[first:layer]) * (self.mlp_read["resid", layer] if site == "mlp_in" else 1)


class _NotAMultiple(Exception):
    pass


@capabilities.once_per_call
def measure_multipliers(adapter: Adapter) -> Multipliers | None:
    try:
        found = _measure(adapter)
        if adapter.has_user_hooks:
            with user_hooks.suspended(adapter.bridge):
                own = _measure(adapter)
            ours, theirs = (
                torch.tensor([*one.carried, *map(one.written.get, adapter.sites("z")), one.final or 0])
                for one in (own, found)
            )
            return found if capabilities.outputs_agree(adapter, ours[:, None], theirs[:, None]) else None
        return found
    except _NotAMultiple:
        return None


def why_not_additive(adapter: Adapter) -> str | None:
    return None if measure_multipliers(adapter) else NOT_ADDITIVE


def multipliers(adapter: Adapter) -> Multipliers:
    found = measure_multipliers(adapter)
    assert found is not None, "ask for the obstacle first"
    return found


def _measure(adapter: Adapter) -> Multipliers:
    attending, last = [layer for _, layer in adapter.sites("z")], adapter.n_layers - 1
    sites = adapter.sites("resid", "ln1_out", "z", "attn_out", "resid_post")
    if len(sites) < 2 * adapter.n_layers + 3 * len(attending):
        raise _NotAMultiple
    sites += adapter.sites("mlp_in", "mlp")
    record, hooks = adapter.recording(sites)
    stream = adapter.final_stream(capabilities.sample_tokens(adapter), hooks)
    nudges, outputs = _nudged(adapter, record)

    # Each pair is what the model made, and what that should be a multiple of.
    pairs: dict[Any, tuple[Tensor, Tensor]] = {
        "final": (stream, adapter.call_module(adapter.norm("final"), record["resid_post", last]))
    }
    for at in range(last + 1):
        normed = adapter.call_module(adapter.norm("pre", at), record["resid", at])
        pairs |= {(site, at): (record[site, at], normed) for site in ("ln1_out", "mlp_in") if (site, at) in record}
        pairs["passed", at] = record.get(("resid", at + 1), record["resid_post", at]), record["resid_post", at]
    pairs |= {("write", at): (record["attn_out", at], adapter.attn_out(at, record["z", at])) for at in attending}
    for ((site, at), nudge), where in product(nudges.items(), ("resid_post", "mlp_in")):
        if (where, at) in outputs:
            pairs[site, where, at] = outputs[where, at][_NUDGED[site]] - outputs[where, at][0], nudge
    found = _multiples(adapter, pairs)

    carried = [found.get(("resid", "resid_post", at), 0) for at in range(last + 1)]
    written = {("z", at): found.get(("attn_out", "resid_post", at), 0) for at in attending}
    read = {at: found.get(("ln1_out", at), 0) for at in attending}
    unchanged = all(found.get(key) == 1 for key in pairs if key[0] in ("passed", "write"))
    if not (unchanged and all([*carried, *written.values(), *read.values()])):
        raise _NotAMultiple
    mlp_read: dict[tuple[str, int], float] = {}
    behind_norm: set[int] = set()
    for _, at in adapter.sites("mlp"):
        if gain := found.get(("mlp", "resid_post", at)):
            written["mlp", at] = gain
        own, heads = (
            found.get(("resid", "mlp_in", at)),
            found.get(("attn_out", "mlp_in", at)) if at in attending else 0.0,
        )
        if own == 0 and found.get(("mlp_in", at)) == 1:
            own, behind_norm = 1.0, behind_norm | {at}
        # Experts beside an MLP share its output, and read the stream by a way of their own.
        if own and heads is not None and not hasattr(adapter.blocks[at].original_component, "experts"):
            mlp_read |= {("resid", at): own, ("z", at): heads}
    return Multipliers(carried, read, written, mlp_read, behind_norm, found.get("final") or None)


def _nudged(adapter: Adapter, record: Activations) -> tuple[Activations, Activations]:
    """One run of several copies. In every block, each copy starts from the recorded stream."""
    tokens, nudges = capabilities.sample_tokens(adapter), {}
    noise = torch.randn(tokens.shape[1], adapter.d_model, generator=torch.Generator().manual_seed(0)).to(adapter.device)

    def nudge(site: Site, value: Tensor) -> Tensor:
        size = torch.stack([record[at, site[1]].float().square().mean().sqrt() for at in ("resid", "resid_post")]).max()
        value = record[site].repeat(_COPIES, 1, 1)
        value[_NUDGED[site[0]]] += (size.where(size > 0, 1) * noise).to(value)
        nudges[site] = value[_NUDGED[site[0]]].float() - value[0].float()
        return value

    def hold(output: Any) -> Any:
        if isinstance(output, tuple):
            return (hold(output[0]), *output[1:])
        if not isinstance(output, Tensor) or output.numel() != _COPIES * noise.numel():
            return output
        return output.reshape(_COPIES, -1)[:1].repeat(_COPIES, 1).view(output.shape)

    outputs, recorders = adapter.recording(adapter.sites("mlp_in", "resid_post"))
    hooks: list[tuple[Site, Hook]] = [(site, partial(nudge, site)) for site in adapter.sites(*_NUDGED)]
    with ExitStack() as stack:
        sited = {adapter.hook_point(*site) for site in adapter.sites("z", "attn_out", "mlp")}
        for block in adapter.blocks:
            for child in block.original_component.children():
                # Some blocks add the stream inside their attention or MLP, so those are held at their sites.
                if not any(one in sited for one in child.modules()) and not isinstance(child, nn.Dropout | nn.Identity):
                    stack.enter_context(output_hook(child, hold))
        adapter.run(tokens.repeat(_COPIES, 1), hooks + recorders)
    return nudges, {site: value.float() for site, value in outputs.items()}


def _multiples(adapter: Adapter, pairs: dict[Any, tuple[Tensor, Tensor]]) -> dict[Any, float]:
    """The factor of each pair that has one. All are fetched together, so that the device is waited for once."""
    factors = {key: _factor(adapter, made, given) for key, (made, given) in pairs.items() if made.shape == given.shape}
    fetched = torch.stack(list(factors.values())).tolist()
    return {key: factor for key, factor in zip(factors, fetched, strict=True) if not isnan(factor)}


def _factor(adapter: Adapter, made: Tensor, given: Tensor) -> Float[Tensor, ""]:
    """The number by which `given` becomes `made`, or NaN. Exactly 1 or 0 is preferred to a fitted one."""
    made, given = made.float(), given.float()
    fitted = (made * given).sum() / given.square().sum()
    factor = torch.full_like(fitted, torch.nan)
    for candidate in (fitted, torch.zeros_like(fitted), torch.ones_like(fitted)):
        factor = candidate.where(capabilities.vectors_agree(adapter, made, candidate * given).all(), factor)
    return factor
