"""Padding in a task of token ids. The model gets no mask, so it must never read any."""

from collections.abc import Sequence

from jaxtyping import Int
from torch import Tensor

from circuits.errors import require
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter

Prompts = Int[Tensor, "example pos"]


def moved_to_the_right(
    clean: Prompts, corrupt: Prompts, positions: Int[Tensor, "*example n"], attention_mask: Int[Tensor, "example pos"]
) -> tuple[Prompts, Prompts, Int[Tensor, "example n"]]:
    """Both prompts with their padding after their tokens, and each example's positions among those tokens."""
    require(
        attention_mask.shape == clean.shape,
        f"attention_mask must have the prompts' shape {list(clean.shape)}, not {list(attention_mask.shape)}",
    )
    is_token, positions = attention_mask != 0, positions.expand(len(clean), -1)
    from_end = positions + is_token.sum(1, keepdim=True)
    from_start = (is_token.cumsum(1) - 1).where(is_token, -1).gather(1, positions.clamp(min=0))
    positions = from_start.where(positions >= 0, from_end)
    outside = (positions < 0).any(1)
    require(not outside.any(), f"a position of row {int(outside.int().argmax())} lies in its padding")
    order = (~is_token).int().argsort(dim=1, stable=True)
    return clean.gather(1, order), corrupt.gather(1, order), positions


def require_none_read(adapter: Adapter, prompts: Prompts, lengths: Int[Tensor, "example"], rows: Sequence[int]) -> None:
    """Refuses prompts that open with padding, or whose `lengths`, up to their last position, reach into it.

    A BOS that opens every row is no padding, nor is an EOS that the tokenizer appends. The BOS, the unknown token and
    id 0 are seldom used to pad, so only a run of them counts.
    """
    vocabulary = Vocabulary(adapter)
    ends = vocabulary.special_ids("eos")
    unknown = set(vocabulary.special_ids("unk"))  # It also stands in for a missing pad token.
    usual_pads = {*ends, *(set(vocabulary.special_ids("pad")) - unknown)}
    rare_pads = {*unknown, *vocabulary.special_ids("bos")} - usual_pads
    if vocabulary.tokenizer is not None:  # Without one, as in a hand-built model, a run of zeros is ordinary.
        rare_pads |= {0} - usual_pads
    appends_eos = vocabulary.appends_eos
    opens_with_bos = bool((prompts[:, 0] == vocabulary.first_token).all())
    for token in usual_pads | rare_pads:
        is_pad = prompts == token
        leading = is_pad.cumprod(1).sum(1)
        if opens_with_bos:
            leading = is_pad[:, 1:].cumprod(1).sum(1).minimum(lengths - 1)
        padding_starts = prompts.shape[1] - is_pad.flip(1).cumprod(1).sum(1)
        trailing = (lengths - padding_starts.clamp(min=1)).clamp(min=0)
        if appends_eos and token in ends and trailing.min() >= 1:
            trailing -= 1
        for counts, side in ((leading, "left"), (trailing, "right")):
            padded = counts > (1 if token in rare_pads else 0)
            require(
                not padded.any(),
                f"row {rows[int(padded.int().argmax())]} ({int(padded.sum())} of {len(rows)} are like it) is padded on "
                f"the {side} with id {token}, which the model would read as text: give Task the batch's "
                "attention_mask (all ones, if this is no padding)",
            )
