import json

import pytest
import torch
import transformers as tf
from families import CONFIGS, DENSE, GROUPED, randomised, tiny
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import circuits
from circuits import CircuitsError, cost

GIB = 2**30
QWEN = dict(
    model_type="qwen3",
    num_hidden_layers=36,
    hidden_size=2560,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    intermediate_size=9728,
)
EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=24)
LATENT = dict(
    kv_lora_rank=12,
    qk_rope_head_dim=4,
    qk_nope_head_dim=8,
    v_head_dim=6,
    n_routed_experts=4,
    first_k_dense_replace=1,
    n_group=1,
    topk_group=1,
    num_key_value_heads=4,
)


def test_the_closed_forms():
    assert [cost.core_flops(4, 8, **how) for how in ({}, {"causal": True}, {"window": 2})] == [512, 320, 224]
    assert cost.attention_flops(4, 8, 2) == 8 * 4 * 64 + 512 and cost.attention_flops(4, 8, 2, True) == 8 * 4 * 64 + 320
    assert cost.attention_pair_count(1000) == 10**6 and cost.kv_cache_size_mb(1000) == 131.072
    assert cost.activation_bytes(2048, 12288, 96) == 2048 * 12288 * (34 + 80)


@given(st.integers(1, 40), st.integers(1, 50))
def test_pairs_are_the_ones_of_a_mask(T, window):
    assert cost.attention_pair_count(T, window=window) == torch.ones(T, T).tril().triu(1 - window).sum()


def test_the_published_shares():
    wide = cost.from_sizes(layers=1, width=4096, heads=32)
    assert round(cost.estimate(tf.GPT2Config().to_dict()).core_share, 2) == 0.10
    assert [round(cost.estimate(wide, T).core_share, 2) for T in (8192, "128k")] == [0.14, 0.73]
    assert cost.estimate(wide, 1).crossover_tokens == 49_151
    assert round(cost.estimate("gpt3").core_share, 3) == 0.014


def test_llama_3():
    short, long = cost.estimate("llama3-8b"), cost.estimate("llama3-8b", "128k")
    assert (short.score_bytes_per_layer, long.score_bytes_per_layer) == (4 * GIB, 1024 * GIB)
    assert (long.crossover_tokens, round(long.core_share, 2), long.kv_cache_bytes) == (
        53_247,
        0.71,
        131_072 * 128 * 1024,
    )
    assert (long.doubling["kv_cache_bytes"], long.doubling["score_bytes_per_layer"]) == (2, 4)
    assert long.lengths[0]["activation_bytes_per_layer"] is None


def counted(model, T=7):
    """The FLOPs that torch counts inside the blocks."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.arange(T)[None])
    blocks = [
        sum(ops.values())
        for name, ops in counter.get_flop_counts().items()
        if name.split(".")[-2:-1] in (["h"], ["layers"])
    ]
    assert len(blocks) == 3
    return sum(blocks)


def predicted(config, T=7):
    """Eager attention multiplies whole matrices, whatever the mask."""
    values = config.to_dict() | dict(layer_types=["full_attention"] * 3)
    return cost.estimate(values, T, lengths=[T], causal=False).lengths[0]["forward_flops"]


def test_the_toy_by_name_and_from_its_folder(toy, tmp_path):
    circuits.save(toy, tmp_path)
    assert cost.estimate(tmp_path).lengths == cost.estimate("toy").lengths
    assert cost.estimate("toy", 7, lengths=[7], causal=False).lengths[0]["core_flops"] == 2 * cost.core_flops(7, 64)


@pytest.mark.parametrize("name", CONFIGS)
def test_flops_are_what_torch_counts(name):
    model = tiny(name)
    assert predicted(model.config) == counted(model)


@pytest.mark.parametrize(
    "config",
    [
        tf.MixtralConfig(**GROUPED, num_local_experts=4, num_experts_per_tok=2),
        tf.Qwen2MoeConfig(**GROUPED, **EXPERTS, num_experts=4, shared_expert_intermediate_size=20, mlp_only_layers=[1]),
        tf.Qwen3MoeConfig(**GROUPED, **EXPERTS, num_experts=4, decoder_sparse_step=2),
        tf.DeepseekV3Config(**DENSE, **EXPERTS, **LATENT, q_lora_rank=10, n_shared_experts=2),
        tf.DeepseekV3Config(**DENSE, **EXPERTS, **LATENT, q_lora_rank=None),
        tf.GptOssConfig(**GROUPED, num_local_experts=4, num_experts_per_tok=2, head_dim=8),
    ],
    ids=lambda config: config.model_type,
)
def test_mixtures_and_latent_attention_are_what_torch_counts(config):
    model = randomised(config)
    model.set_experts_implementation("eager")
    assert predicted(config) == counted(model)


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "olmo2"])
def test_the_cache_is_as_large_as_transformers_own(name):
    model = tiny(name)
    cache = model(torch.arange(7)[None], use_cache=True).past_key_values
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert cost.estimate(model.config.to_dict(), 7, dtype="fp32").kv_cache_bytes == held


def test_a_separate_head_width_also_under_text_config():
    assert cost.estimate(QWEN, 1).kv_cache_bytes == 147_456
    assert cost.estimate({"model_type": "llava", "text_config": QWEN}, 999).lengths == cost.estimate(QWEN, 999).lengths


def test_the_latent_cache_is_labelled():
    found = cost.estimate(tf.DeepseekV3Config().to_dict(), 1)
    assert found.kv_cache_bytes == 70_272 and any("compressed layout" in line for line in found.conventions)


def test_windows_are_capped():
    config = QWEN | dict(head_dim=64, sliding_window=128, layer_types=["sliding_attention", "full_attention"] * 18)
    found = cost.estimate(config, 8192)
    assert found.kv_cache_bytes == 306_708_480 and any("capped" in line for line in found.conventions)
    assert cost.estimate(QWEN | dict(model_type="mistral", sliding_window=128), 8192).crossover_tokens is None
    unused = QWEN | dict(sliding_window=128, use_sliding_window=False)
    assert cost.estimate(unused, 8192).kv_cache_bytes == 8192 * 147_456


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(num_hidden_layers=None), "no layer count"),
        (dict(num_hidden_layers="36"), "whole number"),
        (dict(num_hidden_layers=10**12), "from 1 to 10,000"),
        (dict(intermediate_size=None), "no MLP width"),
        (dict(head_dim=None), "no head_dim"),
        (dict(num_key_value_heads=5), "do not divide"),
        (dict(model_type="mamba"), "not understood"),
        (dict(layer_types=["linear_attention"] * 36), "no layer with attention|cannot build"),
        (dict(model_type="new", mamba_d_state=8), "does not list its layer types"),
        (dict(add_cross_attention=True), "not understood"),
    ],
)
def test_what_is_not_understood_is_refused(change, message):
    with pytest.raises(CircuitsError, match=message):
        cost.estimate(QWEN | change, 1024)


@pytest.mark.parametrize("model", ["gpt3", QWEN, cost.from_sizes(layers=2, width=64, heads=4)])
def test_a_revision_is_never_ignored(model):
    with pytest.raises(CircuitsError, match="no revision 'step7'"):
        cost.estimate(model, 1024, revision="step7")


def test_every_way_to_name_a_model(cli, tmp_path):
    (tmp_path / "config.json").write_text("\ufeff" + json.dumps(QWEN))
    sizes = [
        "--layers",
        36,
        "--width",
        2560,
        "--heads",
        32,
        "--kv-heads",
        8,
        "--head-dim",
        128,
        "--mlp-width",
        9728,
        "--gated",
    ]
    found = [
        cli.json("cost", *model, "--context", "8K")["lengths"]
        for model in ([tmp_path], [tmp_path / "config.json"], sizes)
    ]
    assert found[0] == found[1] == found[2] and 8192 in [row["length"] for row in found[0]]
