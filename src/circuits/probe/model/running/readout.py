"""From a run to the logits that a metric reads, without making the others where that can be avoided."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.probe.model.anatomy import weight_matrices
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter, Site
from circuits.probe.model.pytorch.finite import FiniteCheck
from circuits.probe.model.pytorch.temporary_hooks import Hook, wrap_forward

POSITIONS = 128
_CACHED_NUMBERS = 1_000_000  # Logits that a CPU keeps in its cache while it reduces them.


@dataclass(frozen=True)
class LogitRequest:
    """Without `columns`, all logits. With `normalised`, the columns' log-probabilities. `top` adds the argmax."""

    positions: Int[Tensor, "batch n"]
    columns: Int[Tensor, "batch n column"] | None = None
    normalised: bool = False
    top: bool = False

    def repeated(self, copies: int) -> "LogitRequest":
        columns = None if self.columns is None else self.columns.repeat(copies, 1, 1)
        return replace(self, positions=self.positions.repeat(copies, 1), columns=columns)


@dataclass(frozen=True)
class Readout:
    logits: Float[Tensor, "batch n column"]
    top: Int[Tensor, "batch n"] | None = None

    def rows(self, rows: slice) -> "Readout":
        return Readout(self.logits[rows], None if self.top is None else self.top[rows])


def read(
    adapter: Adapter,
    tokens: Int[Tensor, "batch pos"],
    hooks: Iterable[tuple[Site, Hook]],
    wanted: LogitRequest,
    fast: bool = False,
    check_layers: bool = True,
) -> Readout:
    """Runs the model. The shortcuts that `fast` allows need an unembedding that is one matrix."""
    if fast and wanted.columns is not None and can_select_columns(adapter):
        (
            weight_matrices.unembedding(adapter),
            weight_matrices.logit_bias(adapter),
        )  # Read now, while the layer is still its own.
        if not (wanted.normalised or wanted.top):
            with wrap_forward(adapter.unembedding, lambda _own, stream: _columns(adapter, wanted, stream)):
                # What the model does to its logits, it does to these.
                return Readout(_widened(adapter.run(tokens, hooks, wanted.positions, check_layers=check_layers)))
        if _stretches_hold(adapter):
            stream = adapter.final_stream(tokens, hooks, check_layers).take_along_dim(
                wanted.positions[..., None], dim=1
            )
            return _in_stretches(adapter, stream, wanted)
    return select_logits(_widened(adapter.run(tokens, hooks, wanted.positions, check_layers=check_layers)), wanted)


def logprobs(
    adapter: Adapter, stream: Float[Tensor, "batch pos d_model"], answers: Int[Tensor, "batch pos"], fast: bool
) -> Float[Tensor, "batch pos"]:
    """From the final stream of a run that is over, with the logits of at most `POSITIONS` at once."""
    if not answers.numel():
        return stream.new_zeros(answers.shape, dtype=torch.float32)
    if fast and can_select_columns(adapter) and _stretches_hold(adapter):
        return _in_stretches(adapter, stream, LogitRequest(answers, answers[..., None], normalised=True)).logits[..., 0]
    found, any_token = [], answers[:, :1]
    with ExitStack() as stack:
        for layer, returns in enumerate(capabilities.block_output_lengths(adapter) if fast else ()):
            stack.enter_context(adapter.skipping_block(layer, returns))
        for part, own in zip(stream.split(POSITIONS, 1), answers.split(POSITIONS, 1), strict=True):
            # A pass of one token, whose unembedding is handed these positions: any cap or scale is the model's own.
            logits = adapter.run(any_token, read=lambda made, part=part: part.to(made.device), check_layers=False)  # type: ignore[misc]
            found.append(_widened(logits).log_softmax(-1).gather(-1, own[..., None])[..., 0])
            del logits
    return torch.cat(found, 1)


def _stretches_hold(adapter: Adapter) -> bool:
    on_cpu = weight_matrices.unembedding(adapter).device.type == adapter.device.type == "cpu"
    return on_cpu and not torch.is_grad_enabled() and capabilities.logits_are_uncapped(adapter)


def select_logits(logits: Float[Tensor, "batch n vocab"], wanted: LogitRequest) -> Readout:
    columns = wanted.columns
    top = logits.argmax(-1) if wanted.top else None
    if columns is not None:
        logits = (logits.log_softmax(-1) if wanted.normalised else logits).gather(-1, columns)
    return Readout(logits, top)


def can_select_columns(adapter: Adapter) -> bool:
    return type(adapter.unembedding) is torch.nn.Linear


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _columns(
    adapter: Adapter, wanted: LogitRequest, stream: Float[Tensor, "batch n d_model"]
) -> Float[Tensor, "batch n column"]:
    assert wanted.columns is not None
    weight, bias = weight_matrices.unembedding(adapter), weight_matrices.logit_bias(adapter)
    columns = wanted.columns.to(weight.device)
    logits = (weight[columns] @ stream.to(weight.device)[..., None])[..., 0]
    return logits if bias is None else logits + bias.to(weight.device)[columns]


def _in_stretches(adapter: Adapter, stream: Float[Tensor, "batch n d_model"], wanted: LogitRequest) -> Readout:
    """The softmax over one stretch of the vocabulary after another, so that all logits are never held at once."""
    assert wanted.columns is not None
    rows, columns = stream.flatten(0, 1).T, wanted.columns.flatten(0, 1).T
    size = max(256, _CACHED_NUMBERS // rows.shape[1])
    whole, bias = weight_matrices.unembedding(adapter), weight_matrices.logit_bias(adapter)
    found = _widened(rows.new_zeros(columns.shape))
    peaks, sums, tops = [], [], []
    for start in range(0, len(whole), size):
        weight = whole[start : start + size]
        logits = _widened(
            weight @ rows if bias is None else torch.addmm(bias[start : start + size, None], weight, rows)
        )
        found = logits.gather(0, (columns - start).clamp(0, len(weight) - 1)).where(columns >= start, found)
        peak, top = logits.max(0) if wanted.top else (logits.amax(0), columns[0])
        peaks.append(peak.clamp(min=torch.finfo(peak.dtype).min))
        sums.append(logits.sub_(peaks[-1]).exp_().sum(0))
        tops.append(top + start)
    peak, best = torch.stack(peaks).max(0)
    total = (torch.stack(sums) * (torch.stack(peaks) - peak).exp()).sum(0).log()
    totals = FiniteCheck()
    totals.note("a logit", total)
    totals.require_finite("the numbers overflow in this dtype")
    values = found - peak - total if wanted.normalised else found
    top = torch.stack(tops).gather(0, best[None]).view(stream.shape[:2])
    return Readout(values.T.reshape(wanted.columns.shape), top if wanted.top else None)
