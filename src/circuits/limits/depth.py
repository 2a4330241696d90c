"""Shows rank collapse (Dong et al. 2021): attention averages, so without residual connections all tokens grow alike."""

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from circuits.errors import require_count, require_seed
from circuits.limits.curves import Curves
from circuits.results import versions

_ATTENTION_ALONE = "attention alone"
_WITH_RESIDUAL = "with residual connections"


def rank_collapse(layers: int = 8, *, tokens: int = 32, width: int = 64, seed: int = 0) -> Curves:
    """Stack random attention layers, with and without residual connections, and measure how much tokens still differ.

    X has a row for each token. The measure is ‖X - M‖ / ‖X‖, where every row of M is the mean of X's rows, so it is 0
    when all tokens are the same. Both stacks share their weights, have one unmasked head per layer, and rescale each
    token to a fixed norm after each layer.

    Args:
        layers: The number of layers in each stack.
        tokens: The number of random input vectors.
        width: Their width, d_model.
        seed: The seed of the inputs and the weights.

    Returns:
        `Curves` over the number of layers passed, from 0 to `layers`. `measured` has "attention alone" and "with
        residual connections".

    Caveats:
        The weights are random, and there are no MLPs. Each layer's output is divided by √`layers`, as is usual at
        initialisation. Without that division, tokens would slowly grow alike even with residual connections.

    Example:
        >>> import circuits
        >>> curves = circuits.limits.rank_collapse(layers=8)
        >>> {name: round(float(spread[-1]), 1) for name, spread in curves.measured.items()}
        {'attention alone': 0.0, 'with residual connections': 1.0}
    """
    seed = require_seed(seed)
    n_layers = require_count("layers", layers, low=1, high=1000)
    n_tokens = require_count("tokens", tokens, low=2, high=4096)
    width = require_count("width", width, low=2, high=1024)
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(n_tokens, width))
    streams = {_ATTENTION_ALONE: inputs, _WITH_RESIDUAL: inputs}
    spreads = {name: [_token_spread(inputs)] for name in streams}
    for _ in range(n_layers):
        W_Q, W_K, W_V = rng.normal(size=(3, width, width)) / np.sqrt(width)
        for name, x in streams.items():
            pattern = softmax(x @ W_Q @ (x @ W_K).T / np.sqrt(width), axis=-1)
            attn_out = pattern @ x @ W_V / np.sqrt(n_layers)
            output = x + attn_out if name == _WITH_RESIDUAL else attn_out
            streams[name] = output * np.sqrt(width) / np.linalg.norm(output, axis=-1, keepdims=True)
            spreads[name].append(_token_spread(streams[name]))
    return Curves(
        title="Without residual connections, tokens become alike",
        x_label="layers",
        y_label="how much tokens differ",
        x=np.arange(n_layers + 1),
        measured={name: np.array(values) for name, values in spreads.items()},
        predicted={},
        provenance={"tokens": n_tokens, "width": width, "seed": seed, "versions": versions(packages=())},
        _log_x=False,
        _log_y=True,
    )


def _token_spread(x: Float[np.ndarray, "token width"]) -> float:
    """Return the tokens' distance from their mean, as a share of their norm."""
    return float(np.linalg.norm(x - x.mean(0)) / np.linalg.norm(x))
