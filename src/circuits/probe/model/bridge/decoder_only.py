"""Refuse a model, from its transformers config, unless it is a decoder-only language model with attention heads."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from circuits.errors import require

_REASON = "induction circuits are studied in decoder-only language models"
# What the configs of different families call their number of attention heads.
_HEAD_COUNT_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_query_heads")


def require_decoder(name: str, config: Any) -> None:
    """Raise for an encoder, an encoder-decoder, a model that writes no text, or one without attention heads.

    `name` is the model's name, for the message. A multimodal model passes if its text model does.
    """
    model_type = config.model_type
    text_config = config.get_text_config()
    require(not config.is_encoder_decoder, f"{name} is an encoder-decoder ({model_type}); {_REASON}")
    require(
        model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        f"{name} is an encoder ({model_type}); {_REASON}",
    )

    if model_type in transformers.CONFIG_MAPPING:  # Otherwise it is a custom class, which transformers does not list.
        text_generators = {
            *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        }
        require(
            model_type in text_generators or text_config.model_type in text_generators,
            f"{name} is no language model ({model_type}); {_REASON}",
        )

    has_heads = any(key in text_config.attribute_map or key in vars(text_config) for key in _HEAD_COUNT_KEYS)
    require(has_heads, f"{name} has no attention heads ({model_type})")
