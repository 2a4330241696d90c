"""Rank collapse (Dong et al. 2021): attention averages, so on its own it makes all tokens alike."""

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from circuits.errors import require_count, require_seed
from circuits.limits.curves import Curves
from circuits.results import versions


def rank_collapse(layers: int = 8, *, tokens: int = 32, width: int = 64, seed: int = 0) -> Curves:
    """Stacks random layers of unmasked attention, with and without residual connections.

    The measure is ‖X - 1 mean(X)‖ / ‖X‖, which is 0 when all tokens are the same. Both stacks share their
    weights, and rescale each token to a fixed norm after each layer. A layer's output is divided by the root of
    the depth, as is usual at initialisation; with outputs as large as the stream, tokens slowly converge there too.
    """
    seed = require_seed(seed)
    layers = require_count("layers", layers, 1, 1000)
    tokens = require_count("tokens", tokens, 2, 4096)
    width = require_count("width", width, 2, 1024)
    rng = np.random.default_rng(seed)
    start = rng.normal(size=(tokens, width))
    streams = {"attention alone": start, "with residual connections": start}
    spread = {name: [_spread(start)] for name in streams}
    for _ in range(layers):
        W_Q, W_K, W_V = rng.normal(size=(3, width, width)) / np.sqrt(width)
        for residual, (name, x) in enumerate(streams.items()):
            pattern = softmax(x @ W_Q @ (x @ W_K).T / np.sqrt(width), axis=-1)
            x = residual * x + pattern @ x @ W_V / np.sqrt(layers)
            streams[name] = x * np.sqrt(width) / np.linalg.norm(x, axis=-1, keepdims=True)
            spread[name].append(_spread(streams[name]))
    return Curves(
        "Without residual connections, tokens become alike",
        "layers",
        "how much tokens differ",
        np.arange(layers + 1),
        {name: np.array(values) for name, values in spread.items()},
        {},
        {"tokens": tokens, "width": width, "seed": seed, "versions": versions(())},
        _log_x=False,
        _log_y=True,
    )


def _spread(x: Float[np.ndarray, "token width"]) -> float:
    return float(np.linalg.norm(x - x.mean(0)) / np.linalg.norm(x))
