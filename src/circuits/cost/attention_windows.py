"""What each layer of a transformers config sees: every earlier key, a window, a chunk, or none."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from circuits.errors import require, require_count

_FULL = {"full_attention", "attention", "global", "hybrid", "indexed_attention"}
_SLIDING = {"sliding_attention", "local", "hybrid_sliding"}
_CHUNKED = {"chunked_attention"}
_NONE = {"linear_attention", "conv", "mamba", "recurrent", "mlp", "moe"}
_WINDOW_KEYS = ("sliding_window", "window_size", "attention_window_size")


@dataclass(frozen=True)
class AttentionWindow:
    """A query sees at most `window` keys, itself included. If `chunked`, those from the last multiple of it on."""

    window: int | None = None
    chunked: bool = False

    def sees(self, query: Any, key: Any) -> Any:
        """For positions, or arrays of them."""
        if self.window is None:
            return key <= query
        return (key <= query) & (key >= query - (query % self.window if self.chunked else self.window - 1))


def layer_kinds(config: Mapping[str, Any]) -> list[str] | None:
    """As the config itself lists them."""
    kinds = config.get("layer_types") or config.get("layers_block_type") or config.get("attention_layers")
    if not kinds and config.get("attention_types"):
        kinds = [kind for pattern, times in config["attention_types"] for kind in pattern * times]
    return list(kinds) if kinds else None


def layer_windows(config: Mapping[str, Any], n_layers: int) -> tuple[AttentionWindow | None, ...]:
    """None for a layer without attention. Where no kinds are listed, a window holds in every layer, as it does in
    transformers, unless the config says in which."""
    window = next(filter(None, map(config.get, _WINDOW_KEYS)), None)
    kinds = layer_kinds(config)
    if kinds is None:
        every, first = config.get("sliding_window_pattern") or n_layers + 1, config.get("max_window_layers") or 0
        used = window and config.get("use_sliding_window") is not False
        kinds = ["local" if used and (at + 1) % every and at >= first else "global" for at in range(n_layers)]
    require(len(kinds) == n_layers, f"the config lists {len(kinds)} layer types for {n_layers} layers")
    unknown = sorted(set(kinds) - _FULL - _SLIDING - _CHUNKED - _NONE)
    require(not unknown, f"layers of type {', '.join(unknown)} are not understood")

    def sight(kind: str) -> AttentionWindow | None:
        if kind in _SLIDING:
            return AttentionWindow(require_count("the config's sliding window", window))
        if kind in _CHUNKED:
            return AttentionWindow(
                require_count("the config's attention_chunk_size", config.get("attention_chunk_size")), True
            )
        return AttentionWindow() if kind in _FULL else None

    return tuple(map(sight, kinds))


def settings(config: Any) -> dict[str, Any]:
    """A transformers config object's text model as a dict, with the layer types that its class works out, and
    without a window that its class does not know and so ignores."""
    text = config.get_text_config(decoder=True)
    values = text.to_dict() | {key: getattr(text, key, None) for key in ("layer_types", "layers_block_type")}
    known = type(text).__dataclass_fields__
    return {
        key: value for key, value in values.items() if key not in _WINDOW_KEYS or key in known or layer_kinds(values)
    }
