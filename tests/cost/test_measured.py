"""Configs that only transformers' own classes can read."""

import json

import pytest
import torch
import transformers as tf
from families import CONFIGS, tiny
from shrunk import shrunk
from torch.utils.flop_counter import FlopCounterMode

from circuits import CircuitsError, cost
from circuits.cost import from_config, from_meta_model

MIB = 2**20
DENSE = dict(num_hidden_layers=32, hidden_size=4096, num_attention_heads=32, num_key_value_heads=8)


@pytest.mark.parametrize("family", CONFIGS)
def test_both_ways_of_reading_agree(family):
    values = tiny(family).config.to_dict()
    assert (
        from_meta_model.measure_architecture(values, values, "it").layers
        == from_config.from_config(values, "it").layers
    )


@pytest.mark.parametrize(
    "name",
    ["Qwen3Next", "Qwen3_5", "Lfm2", "Llama4", "Gemma4", "GPTBigCode", "Falcon", "FalconH1", "Jamba",
    "GraniteMoeHybrid",
     "NemotronH", "Glm4Moe", "Cohere2", "Mpt"],
)  # fmt: skip
def test_the_cache_and_the_state_are_what_a_real_run_keeps(name):
    model = shrunk(f"{name}ForCausalLM")
    layers = [vars(layer) for layer in model(torch.arange(7)[None], use_cache=True).past_key_values.layers]
    found = cost.estimate(model.config.to_dict(), 7, dtype="fp32")

    def held(*keys):
        parts = torch.utils._pytree.tree_leaves([layer.get(key) for layer in layers for key in keys])
        return sum(part.nbytes for part in parts if part is not None)

    assert (found.kv_cache_bytes, found.state_bytes) == (
        held("keys", "values"),
        held("conv_states", "recurrent_states"),
    )


@pytest.mark.parametrize(
    "name", ["GPTBigCode", "Falcon", "Glm4Moe", "GraniteMoe", "Phimoe", "Gemma4", "Exaone4", "Glm4MoeLite"]
)
def test_flops_are_what_torch_counts(name):
    model = shrunk(f"{name}ForCausalLM")
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.arange(7)[None])
    counted = sum(
        sum(ops.values())
        for at, ops in counter.get_flop_counts().items()
        if at.split(".")[-2:-1] in (["h"], ["layers"])
    )
    (row,) = cost.estimate(model.config.to_dict(), 7, lengths=7).lengths
    # Eager attention multiplies all 49 pairs, and not only the 28 causal ones.
    assert row["forward_flops"] + row["core_flops"] * 21 // 28 == counted


def test_a_hybrid_names_its_linear_state_apart():
    text = dict(model_type="qwen3_5_text", num_hidden_layers=64, full_attention_interval=4, hidden_size=5120,
                num_attention_heads=24, num_key_value_heads=4, head_dim=256, linear_num_value_heads=48)  # fmt: skip
    found = cost.estimate({"model_type": "qwen3_5", "text_config": text}, 8192)
    assert found.kv_cache_bytes == 512 * MIB and "state of its linear layers" in repr(found)
    assert found.state_bytes == 48 * 2 * (48 * 128 * 128 + (2 * 16 + 48) * 128 * 4)


def test_a_text_config_takes_its_classs_defaults_and_windows():
    text = dict(
        model_type="gemma3_text", hidden_size=2560, intermediate_size=10240, num_hidden_layers=34, sliding_window=1024
    )
    found = cost.estimate({"model_type": "gemma3", "text_config": text}, 8192)
    assert found.kv_cache_bytes == 2 * 2 * 4 * 256 * (5 * 8192 + 29 * 1024)
    assert found.score_bytes_per_layer == 2 * 8 * 8192**2


def test_a_window_that_the_model_ignores_is_not_counted():
    values = DENSE | dict(model_type="llama", intermediate_size=14336, sliding_window=128)
    assert cost.estimate(values, 8192).kv_cache_bytes == 1024 * MIB


def test_chunked_attention_counts_each_chunk():
    config = shrunk("Llama4ForCausalLM", attention_chunk_size=4).config
    (row,) = cost.estimate(config.to_dict(), 10, lengths=10).lengths
    assert config.layer_types.count("chunked_attention") == 3 and row["core_flops"] == 4 * 32 * (3 * (10 + 10 + 3) + 55)


@pytest.mark.parametrize("wrap", [lambda text: text, lambda text: {"model_type": "new_vl", "llm_config": text}])
def test_an_unknown_dense_decoder_gets_its_cache_and_says_that_flops_are_unknown(wrap, cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(wrap(DENSE | {"model_type": "new"})))
    found = cli.json("cost", tmp_path, "--context", "8k", "--plot", tmp_path / "cost.html")
    assert (found["kv_cache_bytes"], found["core_share"], found["lengths"][0]["forward_flops"]) == (
        1024 * MIB,
        None,
        None,
    )
    assert "The FLOPs of the MLPs are not" in cli.text("cost", tmp_path, "--context", "8k")


def test_a_full_size_mixture_is_read_without_its_weights():
    config = tf.Llama4TextConfig().to_dict()
    (row,) = cost.estimate(config, 1, lengths=1).lengths
    assert row["forward_flops"] / 2 == pytest.approx(17e9 - 2 * 202_048 * 5120, rel=0.02)  # Scout's 17B active.


def test_a_saved_config_with_an_infinity(tmp_path):
    tf.BambaConfig(num_hidden_layers=4, attn_layer_indices=[1, 3]).save_pretrained(tmp_path)
    assert cost.estimate(tmp_path, 8192).kv_cache_bytes == 2 * 32 * MIB


@pytest.mark.parametrize(
    "values, layer_mib",
    [
        (dict(model_type="falcon", new_decoder_architecture=True, num_kv_heads=8, num_key_value_heads=8), 32),
        (dict(model_type="new", multi_query_attention=False), 128),
        (dict(model_type="new", multi_query=True), 4),
        (dict(model_type="new", head_dim=192, v_head_dim=128), 40),
    ],
)
def test_shared_keys_count_once(values, layer_mib):
    assert cost.estimate(DENSE | values, 8192).kv_cache_bytes == 32 * layer_mib * MIB


def test_what_is_not_known_is_not_guessed():
    assert cost.estimate(tf.MiniMaxConfig().to_dict(), 8192).state_bytes is None
    with pytest.raises(CircuitsError, match="does not list its layer types"):
        cost.estimate(DENSE | dict(model_type="new", sliding_window=128, global_attn_every_n_layers=4), 8192)
