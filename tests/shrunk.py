"""A tiny random model of any architecture, by shrinking whichever sizes its config class has."""

import copy
from unittest.mock import patch

import torch
import transformers as tf

SMALL = dict(
    vocab_size=96, hidden_size=32, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2, head_dim=8,
    intermediate_size=48, max_position_embeddings=96, bos_token_id=0, eos_token_id=0, pad_token_id=0,
    ffn_dim=48, word_embed_proj_dim=32, rotary_dim=4, sliding_window=12, attention_chunk_size=40,
    attention_window_size=12,
    num_experts=4, num_local_experts=4, n_routed_experts=4, moe_num_experts=4, num_experts_per_tok=2, moe_k=2,
    top_k_experts=2, moe_intermediate_size=16, shared_expert_intermediate_size=16, shared_intermediate_size=16,
    intermediate_size_mlp=48, moe_shared_expert_intermediate_size=16, n_group=1, topk_group=1, first_k_dense_replace=1,
    kv_lora_rank=12, q_lora_rank=10, qk_rope_head_dim=4, qk_nope_head_dim=8, v_head_dim=6,
    linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4,
    mamba_n_heads=8, mamba_num_heads=8, mamba_d_head=8, mamba_head_dim=8, mamba_d_state=8, ssm_state_size=8,
    mamba_d_ssm=64, mamba_chunk_size=16, chunk_size=16, n_groups=1, lru_width=32, kv_channels=8,
    vocab_size_per_layer_input=96, hidden_size_per_layer_input=8, num_nextn_predict_layers=0,
    index_n_heads=2, index_head_dim=8,
    # Multipliers that are 1 by default, where ignoring them would not show.
    residual_multiplier=0.6, embedding_multiplier=2.0, logits_scaling=3.0, attention_multiplier=0.5,
    attention_in_multiplier=0.8, attention_out_multiplier=0.7, key_multiplier=0.9, lm_head_multiplier=0.5,
    # Of a vision or audio tower.
    image_size=16, patch_size=8, depth=1, num_heads=4, out_hidden_size=32, projection_dim=32,
    encoder_layers=1, encoder_attention_heads=4, encoder_ffn_dim=32, d_model=32,
)  # fmt: skip
HYBRID = dict(layer_types=["linear_attention", "full_attention"] * 2)
LOCAL = dict(layer_types=["sliding_attention", "full_attention"] * 2)
LATENT = dict(num_key_value_heads=4, head_dim=None)
SECTIONS = dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1]))
# What the general rule cannot guess, by model type. None leaves a setting to its class.
PARTICULAR = {
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"], HYBRID),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "glm_moe_dsa", "youtu", "minicpm3"], LATENT),
    **dict.fromkeys(["qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text", "glm4v_text"], SECTIONS),
    **dict.fromkeys(["gemma3_text", "gemma4_unified_text"], LOCAL),
    "gemma4_text": LOCAL | dict(global_head_dim=16),
    "gemma3n_text": LOCAL | dict(num_kv_shared_layers=0, laurel_rank=4, activation_sparsity_pattern=[0.0] * 4),
    "lfm2": dict(layer_types=["conv", "full_attention"] * 2, block_multiple_of=8),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "granitemoehybrid": HYBRID | dict(position_embedding_type="nope"),
    "emu3": dict(vocabulary_map={"<image>": 95}),
    "bamba": dict(attn_layer_indices=[1, 3]),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False),
    "nemotron_h": dict(layers_block_type=["linear_attention", "full_attention", "moe", "full_attention"]),
    "zamba2": dict(layers_block_type=["linear_attention", "hybrid"] * 2, use_mamba_kernels=False),
    "recurrent_gemma": dict(block_types=["recurrent", "attention"]),
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]], window_size=12),
    "gpt_bigcode": dict(num_key_value_heads=None),
    "mamba2": dict(num_heads=8),
    "phimoe": dict(sliding_window=None),
}  # fmt: skip


def settings(config_class, **changes):
    fields = {*config_class.__dataclass_fields__}
    names = {key: config_class.attribute_map.get(key, key) for key in SMALL}
    values = {name: SMALL[key] for key, name in reversed(names.items()) if name in fields}
    if "head_dim" not in fields and "rope_parameters" in fields and not hasattr(config_class, "head_dim"):
        values.pop("head_dim", None)
    default = config_class() if config_class.sub_configs else None
    for key in config_class.sub_configs:
        if (part := getattr(default, key, None)) is not None:
            own = settings(type(part), **changes if key == "text_config" else {})
            values[key] = own | ({"model_type": part.model_type} if part.model_type in tf.CONFIG_MAPPING else {})
    changes = {} if "text_config" in values else changes
    values |= PARTICULAR.get(config_class.model_type, {}) | changes
    if values.get("layer_types"):
        values["layer_types"] = values["layer_types"][: values.get("num_hidden_layers")]
    return {key: value for key, value in values.items() if value is not None or key in changes}


def shrunk(architecture, seed=0, **changes):
    """`changes` are to the text model's config."""
    model_class = getattr(tf, architecture)
    config = model_class.config_class(**copy.deepcopy(settings(model_class.config_class, **changes)))
    torch.manual_seed(seed)
    own = tf.AutoModel.from_config

    def built(part, **options):
        """A vision tower that needs the library timm is left out. No picture is ever given."""
        return torch.nn.Identity() if part.model_type == "gemma3n_vision" else own(part, **options)

    with patch.object(tf.AutoModel, "from_config", built):
        model = model_class._from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if isinstance(tensor, torch.nn.Parameter) or name.endswith("layer_scalar"):
                tensor.add_(0.2 * torch.randn_like(tensor))
    return model
