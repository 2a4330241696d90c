"""A head's OV and QK circuits from tokens to tokens (Elhage et al. 2021), and where each row's own token ranks.

With E for the embeddings of some tokens, a row each:

    OV circuit             E W_V W_O W_U                      attending to a token raises which logits?
    direct QK circuit      (E W_Q) M (E W_K)ᵀ                 a token's query matches the key of which token?
    composed QK circuit    (E W_Q) M (E W_V' W_O' W_K)ᵀ       ... or the key that a feeder wrote from which?

W_V' and W_O' belong to the feeder, a head of an earlier layer. M holds the attention's scale and any rotation by
position. Each circuit is multiplied out through the heads' narrow spaces, and for the chosen tokens only.
The norms are included, so entries are in logits.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.errors import require
from circuits.probe.model.anatomy import folding, residual_sum
from circuits.probe.nodes import Head
from circuits.probe.weights.attention_score import score_matrix
from circuits.probe.weights.effective_embedding import TokenEmbeddings
from circuits.probe.weights.head_matrices import effective_output_weights

# Entries are rounded to a millionth of a logit. A rank ignores size, so a trace such as the e⁻²⁰ of attention that
# leaks past a sharp head would otherwise make a perfect diagonal.
DECIMALS = 6


class OwnToken(NamedTuple):
    """How a square table's diagonal stands in its rows. A tie counts against the diagonal.

    In a table of ten tokens or fewer, every entry is among both the ten largest and the ten smallest.

    Attributes:
        top1: The share of rows whose own token has the largest entry.
        top10: The share in which it is among the ten largest.
        bottom10: The share in which it is among the ten smallest.
        lead: The mean of its entry minus the row's largest other one.
    """

    top1: float
    top10: float
    bottom10: float
    lead: float


def rank_own_token(table: Float[Tensor, "token token"]) -> OwnToken:
    """Summarise how each row's own token ranks among the table's tokens."""
    diagonal = table.diagonal()
    rank_from_top = (table >= diagonal[:, None]).sum(-1)
    rank_from_bottom = (table <= diagonal[:, None]).sum(-1)
    best_other = table.clone().fill_diagonal_(-torch.inf).amax(-1)
    return OwnToken(
        top1=int((rank_from_top == 1).sum()) / len(table),
        top10=int((rank_from_top <= 10).sum()) / len(table),
        bottom10=int((rank_from_bottom <= 10).sum()) / len(table),
        lead=float((diagonal - best_other).mean()),
    )


def ov_circuit(embeddings: TokenEmbeddings, head: Head, tokens: Int[Tensor, "token"]) -> Float[Tensor, "token token"]:
    """Return what the head adds to each column's logit, above the average token's, if it attends fully to a row's."""
    W_V, W_O = ov_weights(embeddings, head.layer)
    values = embeddings.normalised(head.layer, embeddings.of(tokens)) @ W_V[head.head]
    return _finite(values @ (W_O[head.head] @ unembeddings(embeddings, tokens).T), head)


def qk_circuit(
    embeddings: TokenEmbeddings, head: Head, through: Head | None, tokens: Int[Tensor, "token"], distance: int
) -> Float[Tensor, "token token"]:
    """Return the attention score of each row's query for each column's key, `distance` positions back.

    With `through`, the key reads only what that earlier head writes when it attends fully to the column's token.
    """
    adapter = embeddings.adapter
    embedded = embeddings.of(tokens)
    at_query = embeddings.normalised(head.layer, embedded)
    if through is None:
        at_key = at_query
    else:
        W_V, W_O = ov_weights(embeddings, through.layer)
        written = embeddings.normalised(through.layer, embedded) @ W_V[through.head] @ W_O[through.head]
        # W_O is scaled as its output is at the final norm. The head reads it before the later skip connections.
        later_skips = residual_sum.multipliers(adapter).between(("resid", head.layer))
        at_key = written / later_skips * embeddings.input_factor(head.layer)

    def project(stream: Float[Tensor, "token d_model"], into: str) -> Float[Tensor, "token d_head"]:
        weight = folding.input_weights(adapter, into, head.layer, head_norm_gain=False)[head.head]  # M has that gain.
        return stream @ weight.T * embeddings.head_norm_factor(into, head)

    return _finite(project(at_query, "q") @ score_matrix(adapter, head, distance) @ project(at_key, "k").T, head)


def ov_weights(
    embeddings: TokenEmbeddings, layer: int
) -> tuple[Float[Tensor, "head d_model d_head"], Float[Tensor, "head d_head d_model"]]:
    """Return a layer's W_V and W_O, which lead from a normalised embedding to the input of the final norm."""
    W_V = folding.input_weights(embeddings.adapter, "v", layer).mT
    factors = W_V.new_tensor([embeddings.head_norm_factor("v", Head(layer, head)) for head in range(len(W_V))])
    W_O = effective_output_weights(embeddings.adapter, layer) * embeddings.output_factor(layer)
    return W_V * factors[:, None, None], W_O


def unembeddings(embeddings: TokenEmbeddings, tokens: Int[Tensor, "token"]) -> Float[Tensor, "token d_model"]:
    """Return the tokens' columns of W_U, centred over the vocabulary, with the whole final norm folded in."""
    return folding.token_directions(embeddings.adapter, tokens) * embeddings.logit_factor()


def _finite(table: Float[Tensor, "token token"], head: Head) -> Float[Tensor, "token token"]:
    require(table.isfinite().all(), f"the circuit of {head} is not finite")
    return table
