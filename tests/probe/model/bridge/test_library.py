"""Each private part of another library that we lean on. After an upgrade, what fails here says what to mend."""

import inspect

import pytest
import torch
import transformers
from families import tiny
from shrunk import shrunk
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge.generalized_components import NormalizationBridge

import circuits


def test_components_keep_their_parts_in_modules(llama):
    block = llama.blocks[0]
    assert {"ln1", "attn", "mlp"} <= set(block._modules) and {"embed", "blocks", "ln_final", "unembed"} <= set(
        llama._modules
    )
    assert set(block.mlp.submodules) == {"gate", "in", "out"} <= set(block.mlp._modules)
    assert (
        type(block.attn.q.original_component) is torch.nn.Linear
        and block.hook_aliases["hook_mlp_out"] == "mlp.hook_out"
    )
    assert block.attn in block.original_component.children()


def test_norms_after_attention_and_on_the_embedding_have_these_names():
    assert "ln1_post" in circuits.load(tiny("gemma2")).blocks[0]._modules
    assert "embed_ln" in circuits.load(tiny("bloom"))._modules


def test_a_forward_in_a_components_own_dict_is_the_one_called():
    block = circuits.load(tiny("llama")).blocks[0]
    vars(block)["forward"] = lambda: "ours"
    assert block() == "ours"


def test_a_hook_point_lists_the_callers_function_behind_each_torch_hook():
    point, own = circuits.load(tiny("llama")).blocks[0].hook_in, lambda value, hook: value
    point.add_hook(own)
    assert [(handle.hook.id, handle.user_hook) for handle in point.fwd_hooks] == [(*point._forward_hooks, own)]


def test_the_native_norm_flag_calls_the_models_own_norm():
    norm, calls = circuits.load(tiny("gpt2")).ln_final, []
    norm.original_component.register_forward_hook(lambda *_: calls.append(1))
    for flag in (False, True):
        vars(norm)["use_native_layernorm_autograd"] = flag
        norm(torch.randn(1, 1, 32))
    assert type(norm) is NormalizationBridge and calls == [1]


@pytest.mark.parametrize("flag", ["use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in"])
def test_the_forks_are_flags_of_the_config(llama, flag):
    assert getattr(llama.cfg, flag) is False and llama.compatibility_mode is False


def test_latent_attention_has_its_heads_first_and_a_gate_is_flagged():
    assert circuits.load(shrunk("DeepseekV3ForCausalLM")).blocks[0].attn.hook_k.pos_dim == 2
    assert circuits.load(shrunk("Qwen3_5ForCausalLM")).cfg.gated_q_proj


def test_the_older_format_has_the_loader_that_our_message_names():
    assert callable(circuits.load("toy").boot_tl_legacy)


def test_transformers_reads_the_switch_for_conversions():
    assert "DISABLE_SAFETENSORS_CONVERSION" in inspect.getsource(transformers.modeling_utils)


def test_a_vision_language_model_is_bridged_without_the_libraries_for_pictures():
    assert SUPPORTED_ARCHITECTURES["Qwen3_5ForConditionalGeneration"].required_libraries == ["torchvision"]
    assert len(circuits.load(shrunk("Qwen3_5ForConditionalGeneration")).blocks) == 4
