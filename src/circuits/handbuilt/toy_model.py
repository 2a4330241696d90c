"""The induction circuit of Elhage et al. 2021, in two layers: [A][B] ... [A] -> [B].

residual stream   token (V)  |  position (T)  |  previous (V)
layer 0           looks at t - 1, and writes that token into `previous`
layer 1           looks for a position whose `previous` is the current token, and copies its token
"""

import numpy as np
from jaxtyping import Float
from transformer_lens.model_bridge import TransformerBridge

from circuits import memory
from circuits.errors import require, require_count
from circuits.handbuilt import rules
from circuits.handbuilt.builder import POSITION, TOKEN, Copy, Head, Match, build, head_weights, matrices_bytes, sizes_of

VOCAB_SIZE, N_CTX, MAX_ORDER, MAX_SHARPNESS = 64, 64, 8, 10_000


def blueprint(V: int, T: int, c: float = rules.SHARPNESS, order: int = 1) -> tuple[dict[str, int], list[list[Head]]]:
    V = require_count("the vocabulary size", V, 2)
    T = require_count("the context length", T, 2)
    order = require_count("order", order, 1, MAX_ORDER)
    require(0 <= c <= MAX_SHARPNESS, f"sharpness must be from 0 to {MAX_SHARPNESS:,}, not {c}")
    steps = range(1, order + 1)
    blocks = {TOKEN: V, POSITION: T, **{rules.slot(step): V for step in steps}}
    second = [rules.induction(order=order, c=c)]
    sizes_of(blocks, [second, [Head([Match(POSITION, POSITION, c)])] * order])  # Refuses what is too large.
    memory.require_room(8 * (order + 3) * T**2, f"a context of {T:,}")
    return blocks, [[rules.offset(T, step, Copy(TOKEN, rules.slot(step)), c) for step in steps], second]


def induction_weights(
    V: int, T: int, c: float = 20.0
) -> tuple[Float[np.ndarray, "2V+T V"], Float[np.ndarray, "2V+T V"], Float[np.ndarray, "2V+T V"]]:
    """W_Q, W_K and W_V of the second head, for scores (x W_Q)(x W_K)ᵀ with no further scaling.

    W_Q is c times the identity on the token block, W_K the identity on the previous-token block, and W_V the
    identity on the token block. W_K also has -1 in the row of position 0, which follows no token.
    """
    blocks, layers = blueprint(V, T, c)
    memory.require_room(matrices_bytes(sizes_of(blocks, layers)), "these matrices")
    return head_weights(blocks, layers[1][0])[:3]


def induction_model(
    vocab_size: int = VOCAB_SIZE, n_ctx: int = N_CTX, *, sharpness: float = rules.SHARPNESS, order: int = 1
) -> TransformerBridge:
    """The circuit as a TransformerBridge, with no tokenizer. With `order=k` it matches the last k tokens."""
    return build(*blueprint(vocab_size, n_ctx, sharpness, order), name="toy")
