"""The refusal of models that are no decoder-only language models with attention heads."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from circuits.errors import require


def require_decoder(name: str, config: Any) -> None:
    kind, need = config.model_type, "induction circuits are studied in decoder-only language models"
    text = config.get_text_config()
    require(not config.is_encoder_decoder, f"{name} is an encoder-decoder ({kind}); {need}")
    require(kind not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, f"{name} is an encoder ({kind}); {need}")
    writes = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    foreign = kind not in transformers.CONFIG_MAPPING  # A class of the caller's own.
    require(foreign or {kind, text.model_type} & writes, f"{name} is no language model ({kind}); {need}")
    counts = ("num_attention_heads", "n_head", "n_heads", "num_query_heads")
    require(
        any(key in text.attribute_map or key in vars(text) for key in counts), f"{name} has no attention heads ({kind})"
    )
