"""Reads from a transformers config which keys each layer attends to: all earlier ones, a window, a chunk, or none."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from circuits.errors import require, require_count

# The names that the configs of different families give to each type of layer.
_FULL_TYPES = {"full_attention", "attention", "global", "hybrid", "indexed_attention"}
_SLIDING_TYPES = {"sliding_attention", "local", "hybrid_sliding"}
_CHUNKED_TYPES = {"chunked_attention"}
_NO_ATTENTION_TYPES = {"linear_attention", "conv", "mamba", "recurrent", "mlp", "moe"}
# The config keys under which they give the size of the sliding window.
_WINDOW_KEYS = ("sliding_window", "window_size", "attention_window_size")


@dataclass(frozen=True)
class AttentionWindow:
    """The keys that a query can attend to in one causal layer.

    Attributes:
        window: The most keys that a query sees, itself included. With None it sees all earlier keys.
        chunked: Whether the window starts anew at each multiple of its size, instead of sliding with the query.
    """

    window: int | None = None
    chunked: bool = False

    def sees(self, query: Any, key: Any) -> Any:
        """Return whether the position `query` can attend to the position `key`. Arrays of positions broadcast."""
        if self.window is None:
            return key <= query
        n_earlier_keys = query % self.window if self.chunked else self.window - 1
        return (key <= query) & (key >= query - n_earlier_keys)


def listed_layer_types(config: Mapping[str, Any]) -> list[str] | None:
    """Return each layer's type as the config lists it, or None if it has no such list."""
    for key in ("layer_types", "layers_block_type", "attention_layers"):
        if config.get(key):
            return list(config[key])
    # GPT-Neo lists repeats of a pattern, such as [[["global", "local"], 6]].
    layer_types: list[str] = []
    for pattern, n_repeats in config.get("attention_types") or ():
        layer_types += pattern * n_repeats
    return layer_types or None


def layer_windows(config: Mapping[str, Any], n_layers: int) -> tuple[AttentionWindow | None, ...]:
    """Return each layer's window, or None for a layer without attention."""
    layer_types = listed_layer_types(config)
    if layer_types is None:
        layer_types = _implied_layer_types(config, n_layers)
    require(len(layer_types) == n_layers, f"the config lists {len(layer_types)} layer types for {n_layers} layers")
    unknown = sorted(set(layer_types) - _FULL_TYPES - _SLIDING_TYPES - _CHUNKED_TYPES - _NO_ATTENTION_TYPES)
    require(not unknown, f"layers of type {', '.join(unknown)} are not understood")
    return tuple(_window_of(layer_type, config) for layer_type in layer_types)


def _sliding_window_size(config: Mapping[str, Any]) -> Any:
    """Return the config's window size, unchecked, or None if it sets none."""
    return next((config[key] for key in _WINDOW_KEYS if config.get(key)), None)


def _implied_layer_types(config: Mapping[str, Any], n_layers: int) -> list[str]:
    """Work out each layer's type where the config lists none.

    As in transformers, a window then holds in every layer, unless the config exempts every nth layer or the first few.
    """
    if _sliding_window_size(config) is None or config.get("use_sliding_window") is False:
        return ["global"] * n_layers
    global_period = config.get("sliding_window_pattern") or 0
    first_windowed_layer = config.get("max_window_layers") or 0
    layer_types = []
    for layer in range(n_layers):
        ends_period = global_period != 0 and (layer + 1) % global_period == 0
        layer_types.append("global" if ends_period or layer < first_windowed_layer else "local")
    return layer_types


def _window_of(layer_type: str, config: Mapping[str, Any]) -> AttentionWindow | None:
    if layer_type in _FULL_TYPES:
        return AttentionWindow()
    if layer_type in _SLIDING_TYPES:
        return AttentionWindow(require_count("the config's sliding window", _sliding_window_size(config)))
    if layer_type in _CHUNKED_TYPES:
        chunk_size = require_count("the config's attention_chunk_size", config.get("attention_chunk_size"))
        return AttentionWindow(chunk_size, chunked=True)
    return None


def text_config_values(config: Any) -> dict[str, Any]:
    """Return the text model's part of a transformers config object as a dict.

    The dict includes the layer types that the config's class works out. If there are no layer types, it leaves out a
    window size that is not a field of the class, since the model ignores such a key.
    """
    text_config = config.get_text_config(decoder=True)
    values = text_config.to_dict()
    for key in ("layer_types", "layers_block_type"):
        values[key] = getattr(text_config, key, None)
    ignored_keys = set(_WINDOW_KEYS) - set(type(text_config).__dataclass_fields__)
    return {key: value for key, value in values.items() if key not in ignored_keys or listed_layer_types(values)}
