"""The model that is studied is the one that the caller has, or it is refused."""

import copy
import json
import os
import pickle

import numpy as np
import peft
import plain
import pytest
import safetensors.torch
import torch
import transformers as tf
from analyses import ANALYSES
from families import randomised, tiny, word_tokenizer
from numpy.testing import assert_allclose
from shrunk import shrunk
from torch.utils._python_dispatch import TorchDispatchMode
from transformer_lens.model_bridge import TransformerBridge

import circuits
from circuits import CircuitsError

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning", "ignore::UserWarning")
TOKENS = torch.arange(1, 21)[None]


def logits(model):
    with torch.no_grad():
        output = model(TOKENS)
    return getattr(output, "logits", output)


def same(first, second):
    torch.testing.assert_close(logits(first), logits(second), atol=2e-4, rtol=0)


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def with_adapter(model, config=None, **options):
    """Every trainable weight is moved, so that each part of the adapter shows."""
    config = config or peft.LoraConfig(r=4, **{"target_modules": ["q_proj", "v_proj"], **options})
    adapted = peft.get_peft_model(model, config).eval()
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.detach().add_(0.2 * torch.randn_like(weight))
    return adapted


def from_folder(folder):
    return tf.AutoModelForCausalLM.from_pretrained(folder)


# Folders


def test_a_folder_with_weights_and_an_adapter_applies_it_once_and_must_be_whole(tmp_path):
    first = with_adapter(from_folder(both := saved(tiny("llama"), tmp_path / "both")))
    same(circuits.load(saved(first, both)), first)

    second = with_adapter(first.merge_and_unload(), target_modules=["o_proj"])
    stacked = circuits.load(saved(second, tmp_path / "second"))
    same(stacked, second)
    assert circuits.composition(stacked).provenance["adapters"] == [str(both), str(tmp_path / "second")]

    weights = safetensors.torch.load_file(both / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    (both / "model.safetensors").write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    for folder in (both, tmp_path / "second"):
        with pytest.raises(CircuitsError, match="lacks 1 of the weights"):
            circuits.load(folder)


def test_a_stale_file_beside_newer_weights_is_refused(tmp_path):
    old = (saved(tiny("llama"), tmp_path / "old") / "model.safetensors").read_bytes()
    (saved(tiny("llama", 1), tmp_path, max_shard_size="40KB") / "model.safetensors").write_bytes(old)
    with pytest.raises(CircuitsError, match="two sets of weights"):
        circuits.load(tmp_path)

    os.utime(tmp_path / "old/model.safetensors", (0, 0))
    torch.save(tiny("llama").state_dict(), tmp_path / "old/pytorch_model.bin")
    same(circuits.load(tmp_path / "old"), tiny("llama"))
    torch.save(tiny("llama", 1).state_dict(), tmp_path / "old/pytorch_model.bin")
    with pytest.raises(CircuitsError, match="two sets of weights"):
        circuits.load(tmp_path / "old")


# Adapters


def with_added_tokens(model, **options):
    model.resize_token_embeddings(100, mean_resizing=False)
    return with_adapter(model, **options)


def merged_beside_active(model):
    adapted = with_adapter(model)
    adapted.add_adapter("other", peft.LoraConfig(r=4, target_modules=["v_proj", "o_proj"], init_lora_weights=False))
    adapted.merge_adapter(["default"])
    for module in adapted.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module._active_adapter = ["default", "other"]
    return adapted


ADAPTERS = {
    "added tokens": with_added_tokens,
    "saved embeddings": lambda model: with_added_tokens(model, modules_to_save=["embed_tokens", "lm_head"]),
    "trainable tokens": lambda model: with_added_tokens(model, trainable_token_indices=[3, 98]),
    "lora_bias": lambda model: with_adapter(model, target_modules=["v_proj", "o_proj", "up_proj"], lora_bias=True),
    "saved norms": lambda model: with_adapter(model, modules_to_save=["input_layernorm", "norm"]),
    "tuned norms": lambda model: with_adapter(model, peft.LNTuningConfig()),
    "ia3": lambda model: with_adapter(model, peft.IA3Config()),
    "merged beside active": merged_beside_active,
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_gives_the_model_that_peft_runs(kind, tied, tmp_path, task):
    adapted = ADAPTERS[kind](from_folder(saved(tiny("llama", tie_word_embeddings=tied), tmp_path / "base")))
    before = logits(adapted)
    same(circuits.load(adapted), adapted)
    assert torch.equal(before, logits(adapted))
    expected = plain.metric(adapted(task.clean).logits, task).detach()
    assert_allclose(circuits.patch_senders(adapted, task, "L2H1").clean, expected, atol=1e-4)
    if kind != "merged beside active":
        same(circuits.load(saved(adapted, tmp_path / "adapter")), adapted)


@pytest.mark.parametrize("name", ["Qwen3_5ForConditionalGeneration", "Gemma3ForConditionalGeneration"])
@pytest.mark.parametrize("trained_on", ["text model", "whole model"])
def test_a_text_only_adapter_on_a_base_with_a_tower(name, trained_on, tmp_path):
    whole = shrunk(name)
    base, model = saved(whole, tmp_path / "base"), whole
    if trained_on == "text model":
        model = tf.AutoModelForCausalLM.from_config(whole.config.text_config)
        model.model.load_state_dict(whole.model.language_model.state_dict())
        model.lm_head.load_state_dict(whole.lm_head.state_dict())
    adapted = with_adapter(model)
    folder = saved(adapted, tmp_path / "adapter")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    weights = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    text_only = {key: weight for key, weight in weights.items() if "vision" not in key}
    (folder / "adapter_model.safetensors").write_bytes(safetensors.torch.save(text_only))
    same(circuits.load(folder), adapted)


@pytest.mark.parametrize("embedding", ["cpu", "disk"])
@pytest.mark.parametrize("way", ["folder", "object"])
def test_a_tied_unembedding_on_disk(way, embedding, task, tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    spread = {"model.embed_tokens": embedding, "model.rotary_emb": "cpu", "model.layers": "cpu"}
    spread |= {"model.norm": "disk", "lm_head": "disk"}
    found = circuits.load(saved(model, tmp_path) if way == "folder" else model, device_map=spread)
    expected = circuits.logit_attribution(model, task).logits
    assert_allclose(circuits.logit_attribution(found, task).logits, expected, atol=1e-5)


# Ablations that last


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("given", ["transformers", "bridge"])
def test_copies_made_in_an_ablation_are_ablated_until_it_ends(family, given, task):
    model = tiny(family) if given == "transformers" else circuits.load(tiny(family))
    with circuits.ablated(model, ["L1H1", "MLP0"]):
        copies = [circuits.load(model), copy.deepcopy(model), copy.deepcopy(circuits.load(model))]
        assert (logits(model) - logits(tiny(family))).abs().max() > 0.1
        for twin in copies:
            same(twin, model)
        pickled = pickle.dumps(model) if given == "transformers" else None
    for twin in [*copies, *([pickle.loads(pickled)] if pickled else [])]:
        same(twin, tiny(family))
        about = circuits.patch_heads(twin, task).provenance
        assert (about["ablated"], about["hooks"], about["slow_paths"]) == ([], [], [])


@pytest.fixture(scope="module")
def cut_and_ablated(worded):
    """A model without L0H1's weights, and whole ones with that head ablated: transformers' own, and a bridge."""
    cut, model, bridge = from_folder(worded), from_folder(worded), circuits.load(worded)
    cut.transformer.h[0].attn.c_proj.weight.detach()[8:16] = 0
    with circuits.ablated(model, "L0H1"), circuits.ablated(bridge, "L0H1"):
        yield circuits.load(cut), (model, bridge)


@pytest.mark.parametrize("name", ANALYSES)
def test_every_analysis_sees_an_ablation_and_names_it(name, cut_and_ablated, task, no_trials):
    cut, ablated = cut_and_ablated
    expected = ANALYSES[name](cut, task).to_frame().select_dtypes("number")
    for model in ablated:
        found = ANALYSES[name](model, task)
        assert found.provenance["ablated"] == [{"nodes": ["L0H1"], "method": "zero"}]
        assert_allclose(found.to_frame().select_dtypes("number"), expected, atol=2e-3)


def test_an_adapted_layer_stays_ablated(task):
    model = with_adapter(tiny("llama"), target_modules=["o_proj"])
    with circuits.ablated(model, "L1H1"):
        expected = plain.metric(model(task.clean).logits, task).detach()
        assert_allclose(circuits.patch_heads(model, task).clean, expected, atol=1e-4)


# Hooks


def late_zeros(module, inputs, output):
    changed = (output[0] if isinstance(output, tuple) else output).clone()
    changed[:, 14:] = 0
    return (changed, *output[1:]) if isinstance(output, tuple) else changed


def long_task():
    clean, corrupt = torch.randint(2, 96, (2, 3, 20), generator=torch.Generator().manual_seed(0))
    return circuits.Task(clean, corrupt, [-1], clean[:, :1], corrupt[:, :1])


@pytest.mark.parametrize(
    "family, path",
    [("llama", "model.layers.1.self_attn"), ("gpt2", "transformer.h.1.attn"), ("gpt2", "transformer.h.1.ln_2")],
)
def test_a_hook_on_a_module_that_the_bridge_replaces_is_carried_over(family, path):
    model, task = tiny(family), long_task()
    intact = circuits.patch_heads(model, task).clean
    model.get_submodule(path).register_forward_hook(late_zeros)
    expected = plain.metric(model(task.clean).logits, task).detach()
    assert_allclose(circuits.patch_heads(model, task).clean, expected, atol=1e-4)
    assert abs(intact - expected.numpy()).max() > 0.1


@pytest.mark.parametrize("path", ["model.layers.1.self_attn", "model.layers.1"])
def test_a_late_hook_that_breaks_the_sum_refuses_attribution(path):
    model = tiny("llama")
    model.get_submodule(path).register_forward_hook(late_zeros)
    with pytest.raises(CircuitsError, match="not a plain sum"):
        circuits.logit_attribution(model, long_task())


def test_a_late_hook_sees_a_long_sequence_whole():
    model = circuits.load(tiny("llama", max_position_embeddings=400))
    model.blocks[0].register_forward_hook(late_zeros)
    assert "a hook edits" in repr(circuits.reach(model, [400], n_sequences=1))


def test_a_hook_that_cannot_be_carried_over_is_refused():
    fused, adapted, wrapped, patched = (
        tiny("gpt2"),
        with_adapter(tiny("llama")),
        with_adapter(tiny("llama")),
        tiny("llama"),
    )
    fused.transformer.h[1].attn.c_attn.register_forward_hook(late_zeros)
    adapted.get_base_model().model.layers[1].self_attn.v_proj.base_layer.register_forward_hook(late_zeros)
    wrapped.register_forward_hook(lambda module, inputs, output: output)
    attention = patched.model.layers[1].self_attn
    attention.forward = lambda *args, forward=attention.forward, **kwargs: late_zeros(0, 0, forward(*args, **kwargs))
    for model in (fused, adapted, wrapped, patched):
        with pytest.raises(CircuitsError, match="would take no part"):
            circuits.load(model)


@pytest.mark.parametrize("path", ["lm_head", ""])
def test_a_hook_on_the_logits_takes_part_or_is_refused_if_it_counts_positions(path):
    def scaling(start):
        def hook(_module, _inputs, output):
            getattr(output, "logits", output)[:, start:] *= 3

        return hook

    model, task = tiny("llama"), long_task()
    with model.get_submodule(path).register_forward_hook(scaling(0)):
        expected = plain.metric(model(task.clean).logits, task).detach()
        assert_allclose(circuits.patch_heads(model, task).clean, expected, atol=1e-3)
    model.get_submodule(path).register_forward_hook(scaling(14))
    with pytest.raises(CircuitsError, match="edits the logits by their position"):
        circuits.patch_heads(model, task)


def test_a_subclass_of_an_attention_that_the_bridge_would_bypass_is_refused():
    model = tiny("llama")
    attention = model.model.layers[1].self_attn

    class Edited(type(attention)):
        def forward(self, *args, **kwargs):
            return late_zeros(0, 0, super().forward(*args, **kwargs))

    attention.__class__ = Edited
    with pytest.raises(CircuitsError, match="would take no part"):
        circuits.load(model)


def adapter_folder(tmp_path, **options):
    tiny("llama").save_pretrained(tmp_path / "base")
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, **options)
    )
    model.save_pretrained(tmp_path / "adapter")
    return model


def test_an_adapter_that_replicates_layers_loads(tmp_path, task):
    model = adapter_folder(tmp_path, layer_replication=[(0, 2), (1, 2)])
    expected = model(task.clean, use_cache=False).logits
    assert torch.allclose(circuits.load(tmp_path / "adapter")(task.clean), expected, atol=1e-4)


def test_a_stale_adapter_beside_a_newer_one_is_refused(tmp_path):
    model = adapter_folder(tmp_path)
    os.utime(tmp_path / "adapter/adapter_model.safetensors", (1, 1))
    model.base_model.model.model.layers[0].self_attn.v_proj.lora_A["default"].weight.data += 1
    model.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    with pytest.raises(CircuitsError, match="two sets of weights"):
        circuits.load(tmp_path / "adapter")


def test_a_model_from_a_subfolder_does_not_get_the_tokenizer_above_it(tmp_path):
    for folder, bos in ((tmp_path, True), (tmp_path / "v1", False)):
        tiny("llama").save_pretrained(folder)
        word_tokenizer(bos).save_pretrained(folder)
    with pytest.raises(CircuitsError, match="which subfolder.*tokenizer="):
        circuits.attention(tf.AutoModelForCausalLM.from_pretrained(tmp_path, subfolder="v1"), "L0H0", "A B")


# Attention and tokens as the model has them by default


def test_falcons_alibi_is_counted_once(tmp_path):
    sizes = dict(vocab_size=96, hidden_size=32, num_hidden_layers=2, num_attention_heads=4)
    eager = randomised(tf.FalconConfig(**sizes, alibi=True, multi_query=False, parallel_attn=False, bias=True))
    for weight in eager.transformer.h[0].self_attention.query_key_value.parameters():
        weight.detach().zero_()
    default = from_folder(saved(eager, tmp_path))
    expected = (torch.arange(8) * 0.25 / 8**0.5).softmax(0)  # Head 0's slope is a quarter.
    for given in (tmp_path, default):
        same(circuits.load(given), default)
        assert_allclose(circuits.attention(given, "L0H0", range(8)).patterns["L0H0"][-1], expected, atol=1e-3)
    word_tokenizer().save_pretrained(tmp_path)
    for given in (eager, TransformerBridge.boot_transformers(str(tmp_path), device="cpu")):
        with pytest.raises(CircuitsError, match="ALiBi's bias twice"):
            circuits.attention(given, "L0H0")


@pytest.mark.parametrize("family", ["neox", "llama", "gpt2"])
@pytest.mark.parametrize("bos, adds_bos", [(True, False), (True, True), (False, False)])
def test_the_model_and_its_tasks_see_the_same_tokens(family, bos, adds_bos, tmp_path):
    word_tokenizer(bos, adds_bos).save_pretrained(saved(tiny(family), tmp_path))
    model, rows = circuits.load(tmp_path), [dict(clean="A B C", corrupt="A C C", answer="Mary", wrong_answer="John")]
    task = circuits.Task.from_prompts(model, rows)
    assert model.to_tokens("A B C").tolist() == task.clean.tolist() and task.clean.shape[1] == 3 + bos
    assert model.get_token_position(" C", "A B C") == task.positions.item()
    with circuits.ablated(model, "L1H1"):
        inside = plain.metric(model("A B C"), task).item()
    found = circuits.ablate(model, task, "L1H1", method="zero")
    assert found.clean[0] + found.effect == pytest.approx(inside, abs=1e-4)


def test_the_callers_own_bridge_decides_on_the_bos(worded):
    model = circuits.load(worded)
    model.cfg.default_prepend_bos = False
    task = circuits.Task.from_prompts(model, [dict(clean="A B", corrupt="A C", answer="C")])
    assert task.clean.tolist() == model.to_tokens("A B").tolist() == [[3, 16]]


# Torch's settings


class Tf32(TorchDispatchMode):
    """Keeps ten bits of each factor of a matrix product while torch allows that, as a recent GPU does."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_product = op.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm")
        if is_product and torch.backends.mkldnn.matmul.fp32_precision == "tf32" and args[-1].dtype == torch.float32:
            args = (*args[:-2], *((factor.view(torch.int32) & -(2**13)).view(torch.float32) for factor in args[-2:]))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_tf32_refuses_nothing_and_its_rounding_is_measured(family, task):
    exact = circuits.patch_senders(tiny(family), task, "L2H1")
    torch.set_float32_matmul_precision("high")
    try:
        with Tf32():
            model = circuits.load(tiny(family))
            found = circuits.patch_senders(model, task, "L2H1")
            circuits.composition(model), circuits.faithfulness(model, task, ["L0H0"])
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    noise = np.sqrt(np.mean([(found.clean - exact.clean) ** 2, (found.corrupt - exact.corrupt) ** 2]))
    assert found.provenance["rounding_noise"] == pytest.approx(noise, rel=0.05) and noise > 1e-4
    assert found.provenance["tf32"] and found.provenance["slow_paths"] == []
    assert_allclose(found.effects, exact.effects, atol=0.05)
