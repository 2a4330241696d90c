"""The model called "toy": the induction circuit of Elhage et al. 2021, [A][B] ... [A] -> [B], with hand-set weights.

Its residual stream has three *blocks*: named ranges of dimensions, each of which holds one thing one-hot. With a
vocabulary of V tokens and a context of T:

    residual stream   token (V)  |  position (T)  |  previous (V)
    layer 0           attends to t - 1, and writes that token into `previous`
    layer 1           attends to a position whose `previous` is the current token, and copies its token

A toy of `order` k matches the last k tokens. It has a block, and a head in layer 0, for each of k offsets.
"""

import numpy as np
from jaxtyping import Float
from transformer_lens.model_bridge import TransformerBridge

from circuits import memory
from circuits.errors import require, require_count
from circuits.handbuilt import rules
from circuits.handbuilt.builder import build, bytes_to_build_head, head_weights, sizes_of
from circuits.handbuilt.components import POSITION, TOKEN, Copy, Head, Match

VOCAB_SIZE = 64  # Tokens, by default.
N_CTX = 64  # Positions, by default.
MAX_ORDER = 8  # Tokens matched. Each one adds a block and a head, and doubles the largest attention score.
MAX_SHARPNESS = 10_000  # In attention scores, far past the point where the softmax saturates.


def induction_model(
    vocab_size: int = VOCAB_SIZE, n_ctx: int = N_CTX, *, sharpness: float = rules.SHARPNESS, order: int = 1
) -> TransformerBridge:
    """Build the toy: a previous-token head in layer 0 and an induction head in layer 1, with hand-set weights.

    Args:
        vocab_size: The number of tokens.
        n_ctx: The longest sequence.
        sharpness: The attention score by which the intended key beats the others, from 0 to 10,000.
        order: How many of the last tokens the induction head matches, from 1 to 8.

    Returns:
        A `TransformerBridge` with no MLPs, no norms and no tokenizer. With the defaults it is the model "toy".

    Caveats:
        Where the current token has not occurred before, it predicts one of the tokens so far. Tokens and positions
        are one-hot, so the weights grow with the square of `vocab_size` and of `n_ctx`.

    Example:
        >>> import torch
        >>> import circuits
        >>> model = circuits.handbuilt.induction_model(vocab_size=10, n_ctx=8)
        >>> model(torch.tensor([[3, 7, 5, 3, 7]]))[0, -2:].argmax(-1).tolist()
        [7, 5]
    """
    blocks, layers = toy_blocks_and_layers(vocab_size, n_ctx, sharpness, order)
    return build(blocks, layers, name="toy")


def induction_weights(
    V: int, T: int, c: float = 20.0
) -> tuple[Float[np.ndarray, "2V+T V"], Float[np.ndarray, "2V+T V"], Float[np.ndarray, "2V+T V"]]:
    """Return W_Q, W_K and W_V of the toy's induction head, for a residual stream of token | position | previous token.

    Args:
        V: The vocabulary size.
        T: The context length.
        c: The sharpness: the attention score by which the intended key beats the others.

    Returns:
        Three arrays of shape [2V + T, V]. W_Q is c times the identity on the token block, W_K the identity on the
        previous-token block, and W_V the identity on the token block. W_K also has -1 in the row of position 0,
        which follows no token.

    Caveats:
        They are for scores (x W_Q)(x W_K)ᵀ with no further scaling. TransformerLens divides scores by the root of
        d_head, so the W_Q inside `induction_model` is larger by that factor.

    Example:
        >>> import circuits
        >>> W_Q, W_K, W_V = circuits.handbuilt.induction_weights(V=2, T=3, c=5.0)
        >>> W_Q[:2].tolist()
        [[5.0, 0.0], [0.0, 5.0]]
    """
    blocks, layers = toy_blocks_and_layers(V, T, sharpness=c)
    memory.require_room(bytes_to_build_head(sizes_of(blocks, layers)), "these matrices")
    induction_head = head_weights(blocks, head=layers[1][0])  # L1H0.
    return induction_head.W_Q, induction_head.W_K, induction_head.W_V


def toy_blocks_and_layers(
    vocab_size: int, n_ctx: int, sharpness: float = rules.SHARPNESS, order: int = 1
) -> tuple[dict[str, int], list[list[Head]]]:
    """Check the toy's settings, and return its blocks' widths and each layer's heads, as `build` takes them."""
    vocab_size = require_count("the vocabulary size", vocab_size, low=2)
    n_ctx = require_count("the context length", n_ctx, low=2)
    order = require_count("order", order, low=1, high=MAX_ORDER)
    require(0 <= sharpness <= MAX_SHARPNESS, f"sharpness must be from 0 to {MAX_SHARPNESS:,}, not {sharpness}")

    block_by_offset = {offset: rules.token_block(offset) for offset in range(1, order + 1)}
    blocks = {TOKEN: vocab_size, POSITION: n_ctx} | dict.fromkeys(block_by_offset.values(), vocab_size)
    layer_1 = [rules.induction(order=order, sharpness=sharpness)]

    # Each head of layer 0 holds an [n_ctx, n_ctx] table of float64, and making a table takes three temporary ones. So
    # the size is checked first: `sizes_of` refuses too large a model, and is given heads that hold no table yet.
    placeholder = Head([Match(POSITION, POSITION, sharpness)])
    sizes_of(blocks, [[placeholder] * order, layer_1])
    memory.require_room(8 * (order + 3) * n_ctx**2, f"a context of {n_ctx:,}")

    layer_0 = [rules.offset(n_ctx, offset, Copy(TOKEN, block), sharpness) for offset, block in block_by_offset.items()]
    return blocks, [layer_0, layer_1]
