"""Which layers of a transformers config see only their last few keys."""

from collections.abc import Mapping
from typing import Any

from circuits.errors import require, require_count

# In configs saved before `layer_types` existed, these families make every n-th layer a full one.
_FULL_EVERY = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6}


def layer_windows(config: Mapping[str, Any], n_layers: int) -> tuple[int | None, ...]:
    """Per layer, the most keys that a query sees, itself included; None where there is no limit."""
    window = config.get("sliding_window") or config.get("window_size")
    kinds = config.get("layer_types") or config.get("attention_layers")
    if not kinds and config.get("attention_types"):
        kinds = [kind for pattern, times in config["attention_types"] for kind in pattern * times]
    if kinds:
        require(len(kinds) == n_layers, f"the config lists {len(kinds)} layer types for {n_layers} layers")
        unknown = sorted(set(kinds) - {"full_attention", "sliding_attention", "global", "local"})
        require(not unknown, f"layers of type {', '.join(unknown)} are not understood")
        windowed = [kind in ("sliding_attention", "local") for kind in kinds]
    elif not window or config.get("use_sliding_window") is False:
        windowed = [False] * n_layers
    elif every := config.get("sliding_window_pattern") or _FULL_EVERY.get(config.get("model_type", "")):
        windowed = [(layer + 1) % every != 0 for layer in range(n_layers)]
    else:
        windowed = [layer >= config.get("max_window_layers", 0) for layer in range(n_layers)]
    if any(windowed):
        window = require_count("the config's sliding window", window)
    return tuple(window if limited else None for limited in windowed)
