"""Padding in a batch of prompts that a user gives as token ids.

Models are run without an attention mask. That is exact if all padding comes after the last position that is read,
where causal attention never looks. With the user's mask, padding is moved there. Without a mask, prompts that seem to
have padding anywhere else are refused.
"""

from collections.abc import Sequence

from jaxtyping import Bool, Int
from torch import Tensor

from circuits.errors import require
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter


def move_padding_to_the_right(
    clean: Int[Tensor, "example pos"],
    corrupt: Int[Tensor, "example pos"],
    positions: Int[Tensor, "*example n"],
    attention_mask: Int[Tensor, "example pos"],
) -> tuple[Int[Tensor, "example pos"], Int[Tensor, "example pos"], Int[Tensor, "example n"]]:
    """Returns both prompts with their padding after their tokens, and the new indices of the `n` positions to read.

    A negative position counts from the last token of its row that is not padding.
    """
    require(
        attention_mask.shape == clean.shape,
        f"attention_mask must have the prompts' shape {list(clean.shape)}, not {list(attention_mask.shape)}",
    )
    is_token = attention_mask != 0
    positions = positions.expand(len(clean), -1)
    position_among_tokens = (is_token.cumsum(1) - 1).where(is_token, -1)
    counted_from_start = position_among_tokens.gather(1, positions.clamp(min=0))
    counted_from_end = positions + is_token.sum(1, keepdim=True)
    positions = counted_from_start.where(positions >= 0, counted_from_end)
    reads_padding = (positions < 0).any(1)
    require(not reads_padding.any(), f"a position of row {int(reads_padding.int().argmax())} lies in its padding")

    tokens_first = (~is_token).int().argsort(dim=1, stable=True)
    return clean.gather(1, tokens_first), corrupt.gather(1, tokens_first), positions


def require_no_padding_is_read(
    adapter: Adapter, prompts: Int[Tensor, "example pos"], lengths: Int[Tensor, "example"], rows: Sequence[int]
) -> None:
    """Refuses prompts that open with padding, or whose first `lengths` tokens end in it.

    A BOS that opens every row is no padding, nor is an EOS that the tokenizer appends. `adapter` wraps the model,
    whose special tokens are looked up. `rows` has the number by which an error calls each prompt.
    """
    vocabulary = Vocabulary(adapter)
    opens_with_bos = bool((prompts[:, 0] == vocabulary.first_token).all())
    appended_tokens = vocabulary.special_ids("eos") if vocabulary.appends_eos else ()
    for token, shortest_run in _padding_tokens(vocabulary).items():
        is_token = prompts == token
        if opens_with_bos:
            leading = _leading_run(is_token[:, 1:]).minimum(lengths - 1)
        else:
            leading = _leading_run(is_token)
        # `trailing` is how much of the run of this token that ends a row lies within its first `lengths` tokens.
        final_run_start = prompts.shape[1] - _leading_run(is_token.flip(1))
        trailing = (lengths - final_run_start.clamp(min=1)).clamp(min=0)
        if token in appended_tokens and trailing.min() >= 1:
            trailing -= 1

        for side, run_lengths in (("left", leading), ("right", trailing)):
            is_padded = run_lengths >= shortest_run
            first_row = rows[int(is_padded.int().argmax())]
            require(
                not is_padded.any(),
                f"row {first_row} ({int(is_padded.sum())} of {len(rows)} are like it) is padded on "
                f"the {side} with id {token}, which the model would read as text: give Task the batch's "
                "attention_mask (all ones, if this is no padding)",
            )


def _padding_tokens(vocabulary: Vocabulary) -> dict[int, int]:
    """The ids that people pad with, each with the shortest run of it that counts as padding.

    One EOS or pad token counts. The BOS, the unknown token and id 0 are seldom used to pad, so it takes two.
    """
    unknown = set(vocabulary.special_ids("unk"))  # A tokenizer without a pad token reports its unknown token.
    usual = set(vocabulary.special_ids("eos")) | (set(vocabulary.special_ids("pad")) - unknown)
    seldom = unknown | set(vocabulary.special_ids("bos"))
    if vocabulary.tokenizer is not None:  # Without one, as in a hand-built model, a run of zeros is ordinary.
        seldom.add(0)
    return dict.fromkeys(seldom, 2) | dict.fromkeys(usual, 1)


def _leading_run(mask: Bool[Tensor, "example pos"]) -> Int[Tensor, "example"]:
    """How many entries at the start of each row are true."""
    return mask.cumprod(1).sum(1)
