"""Whether the residual stream is a sum of what the layers write, and with which multipliers.

Paths, attributions and folded weights all assume so. It is measured on a short input: with every branch of a block
held fixed, a nudge to its input, or to what its attention wrote, must reach its output as a multiple of itself.
"""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from circuits.probe.model import callers, trials
from circuits.probe.model.hooks import Hook, hooked
from circuits.probe.model.wiring import Record, Site, Wiring

NOT_ADDITIVE = (
    "its residual stream is not a plain sum of its layers' outputs (a block normalises or rescales it, or a hook "
    "edits it)"
)
_NUDGED = {"resid": 1, "written": 2}  # Which of three copies of the input is nudged where.


@dataclass(frozen=True)
class Gains:
    """By layer: on the stream through it, on what its attention writes, and on what its attention reads."""

    carried: list[float]
    written: dict[int, float]
    read: dict[int, float]
    final: float | None  # Between the last norm and the unembedding; None if more than a multiplier lies there.

    def between(self, sender: int, receiver: int | None = None) -> float:
        """From a layer's attention to the input of a later layer, or of the last norm."""
        return self.written[sender] * prod(self.carried[sender + 1 : receiver])


class _NotAMultiple(Exception):
    pass


@trials.once
def gains(wiring: Wiring) -> Gains | None:
    try:
        found = _measure(wiring)
        if wiring.watched:
            with callers.suspended(wiring.bridge):
                own = _measure(wiring)
            ours, theirs = (torch.tensor([*one.carried, *one.written.values(), one.final or 0]) for one in (own, found))
            return found if trials.agree(wiring, ours[:, None], theirs[:, None]) else None
        return found
    except _NotAMultiple:
        return None


def obstacle(wiring: Wiring) -> str | None:
    return None if gains(wiring) else NOT_ADDITIVE


def known_gains(wiring: Wiring) -> Gains:
    found = gains(wiring)
    assert found is not None, "ask for the obstacle first"
    return found


def _measure(wiring: Wiring) -> Gains:
    attending, last = [layer for _, layer in wiring.everywhere("z")], wiring.n_layers - 1
    sites = wiring.everywhere("resid", "input", "z", "written", "resid_post")
    if len(sites) < 2 * wiring.n_layers + 3 * len(attending):
        raise _NotAMultiple
    tokens, multiple = trials.sample_tokens(wiring), partial(_multiple, wiring)
    record, hooks = wiring.recording(sites)
    stream, final = wiring.final_stream(tokens, hooks), None
    with suppress(_NotAMultiple):
        final = multiple(stream, wiring.call(wiring.norm("final"), record["resid_post", last]))
    read = {
        at: multiple(record["input", at], wiring.call(wiring.norm("pre", at), record["resid", at])) for at in attending
    }
    same = [(record["resid", layer + 1], record["resid_post", layer]) for layer in range(last)]
    same += [(record["written", layer], wiring.write(layer, record["z", layer])) for layer in attending]
    if not all(trials.agree(wiring, *pair) for pair in same):
        raise _NotAMultiple

    nudges, outputs = _nudged(wiring, record)
    found = {
        (site, layer): multiple(outputs["resid_post", layer][_NUDGED[site]] - outputs["resid_post", layer][0], nudge)
        for (site, layer), nudge in nudges.items()
    }
    return Gains(
        [found["resid", at] for at in range(last + 1)], {at: found["written", at] for at in attending}, read, final
    )


def _nudged(wiring: Wiring, record: Record) -> tuple[Record, Record]:
    """One run of three copies. In every block, each copy starts from the recorded stream."""
    tokens, nudges = trials.sample_tokens(wiring), {}
    noise = torch.randn(tokens.shape[1], wiring.d_model, generator=torch.Generator().manual_seed(0)).to(wiring.device)

    def nudge(site: Site, value: Tensor) -> Tensor:
        size = max(float(record[at, site[1]].float().square().mean().sqrt()) for at in ("resid", "resid_post")) or 1
        value = record[site].repeat(3, 1, 1)
        value[_NUDGED[site[0]]] += (size * noise).to(value)
        nudges[site] = value[_NUDGED[site[0]]].float() - value[0].float()
        return value

    def hold(output: Any) -> Any:
        if isinstance(output, tuple):
            return (hold(output[0]), *output[1:])
        if not isinstance(output, Tensor) or output.numel() != 3 * noise.numel():
            return output
        return output.reshape(3, -1)[:1].repeat(3, 1).view(output.shape)

    outputs, recorders = wiring.recording(wiring.everywhere("resid_post"))
    hooks: list[tuple[Site, Hook]] = [(site, partial(nudge, site)) for site in wiring.everywhere(*_NUDGED)]
    hooks += [(site, hold) for site in wiring.everywhere("mlp")]
    with ExitStack() as stack:
        for block in wiring.blocks:
            sited = [block._modules.get(name) for name in ("attn", "mlp", "ln1_post")]
            for child in block.original_component.children():
                # Some blocks add the stream inside their attention or MLP, so those are held at their sites.
                if not any(one in sited for one in child.modules()) and not isinstance(child, nn.Dropout | nn.Identity):
                    stack.enter_context(hooked(child, hold))
        wiring.run(tokens.repeat(3, 1), hooks + recorders)
    return nudges, {site: value.float() for site, value in outputs.items()}


def _multiple(wiring: Wiring, made: Tensor, given: Tensor) -> float:
    if made.shape == given.shape:
        if trials.agree(wiring, made, given):
            return 1.0
        factor = float((made.double() * given.double()).sum() / given.double().square().sum())
        if abs(factor) > 1e-4 and trials.agree(wiring, made, factor * given.float()):
            return factor
    raise _NotAMultiple
