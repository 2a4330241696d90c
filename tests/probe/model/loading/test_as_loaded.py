"""Adapters, device maps, quantisation and 16 bits, and the caller's model after each."""

import copy
import gc
import json
import warnings
import weakref
from functools import cache, partial

import accelerate
import numpy as np
import peft
import plain
import pytest
import safetensors.torch
import torch
import transformers as tf
from analyses import ANALYSES
from comparisons import example_task
from families import tiny, word_tokenizer
from numpy.testing import assert_allclose
from reference import Reference
from shrunk import shrunk
from transformer_lens.model_bridge.sources import build_bridge_from_module

import circuits
from circuits import CircuitsError, CircuitsWarning, memory
from circuits.probe.model.loading import build_bridge

pytestmark = [
    pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning", "ignore:fan_in_fan_out"),
    pytest.mark.usefixtures("no_trials"),
]
TARGETS = {"gpt2": ["c_attn", "c_proj"], "neox": ["query_key_value", "dense"], "llama": ["q_proj", "v_proj", "o_proj"]}
ON_DISK = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk",
           "model.layers.2": "disk", "model.norm": "disk", "lm_head": "disk"}  # fmt: skip


def lora(family="llama", **more):
    return peft.LoraConfig(r=4, target_modules=TARGETS[family], init_lora_weights=False, **more)


def adapted(family="llama", **more):
    return peft.get_peft_model(tiny(family), lora(family, **more)).eval()


def with_adapter_added():
    model = tiny("llama")
    model.add_adapter(lora())
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def quantised(folder, bits):
    pytest.importorskip("bitsandbytes")
    config = tf.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = tiny("llama", hidden_size=64, intermediate_size=64)
    return tf.AutoModelForCausalLM.from_pretrained(
        saved(model, folder), quantization_config=config, device_map="cpu", attn_implementation="eager"
    )


def numbers(model, task):
    results = circuits.patch_heads(model, task), circuits.patch_senders(model, task, "L2H1")
    weights = circuits.composition(model).scores, circuits.ov_copying(model).eigenvalues
    direct = circuits.logit_attribution(model, task).logits, circuits.score_heads(model, n_sequences=2)["copying"]
    return np.concatenate([np.ravel(one) for one in (*(result.effects for result in results), *weights, *direct)])


@cache
def numbers_of_plain(family):
    return numbers(tiny(family), example_task())


HANDED = {
    "plain": lambda folder: tiny("gpt2").train(),
    "bfloat16": lambda folder: tiny("neox").bfloat16(),
    "sdpa": lambda folder: tf.AutoModelForCausalLM.from_pretrained(saved(tiny("llama"), folder)),
    "compiled": lambda folder: torch.compile(tiny("llama"), backend="eager"),
    "parallel": lambda folder: torch.nn.DataParallel(tiny("llama")),
    "dispatched": lambda folder: accelerate.dispatch_model(tiny("gpt2"), {"": "cpu"}, force_hooks=True),
    "offloaded": lambda folder: accelerate.dispatch_model(tiny("llama"), ON_DISK, offload_dir=folder),
    "PeftModel": lambda folder: adapted("gpt2"),
    "PeftModel in bfloat16": lambda folder: adapted("neox").bfloat16(),
    "add_adapter": lambda folder: with_adapter_added(),
    "8 bits": lambda folder: quantised(folder, 8),
    "4 bits": lambda folder: quantised(folder, 4),
    "bridge": lambda folder: circuits.load(tiny("llama")),
}


@pytest.mark.parametrize("way", HANDED)
def test_the_callers_model_is_never_changed_nor_copied_twice(way, task, tmp_path, monkeypatch):
    model = HANDED[way](tmp_path)

    def state():
        modules = [
            (name, type(one), one.training, sorted(vars(one)), len(one._forward_hooks))
            for name, one in model.named_modules()
        ]
        weights = {
            name: (one.dtype, one.is_meta or one.float().sum().item())
            for name, one in model.state_dict().items()
            if torch.is_tensor(one)
        }
        torch.manual_seed(0)
        with torch.no_grad():
            output = getattr(model, "_orig_mod", model)(task.clean)
        config = getattr(model, "module", model).config
        return (
            modules,
            weights,
            getattr(output, "logits", output).tolist(),
            config.to_dict(),
            config._attn_implementation,
        )

    state()  # Some layers set themselves up in their first run.
    before, made, build = state(), [], build_bridge.build_bridge
    monkeypatch.setattr(build_bridge, "build_bridge", lambda *args, **kwargs: made.append(1) or build(*args, **kwargs))
    first, second = (circuits.patch_heads(model, task).effects for _ in range(2))
    circuits.confirm(model, n_sequences=4)
    assert len(made) == (way != "bridge") and (first == second).all()
    circuits.patch_heads(circuits.load(model), task)
    assert state() == before


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.gpt_neox.layers[0].attention.query_key_value.weight.data.mul_(2),
        lambda model: (weight := model.gpt_neox.layers[1].attention.dense.weight.data).copy_(weight.roll(8, 1)),
        lambda model: model.gpt_neox.layers[1].mlp.register_forward_hook(lambda module, inputs, output: 2 * output),
        lambda model: model.gpt_neox.layers[1].attention.dense.weight.data[:8, :8].neg_(),
        lambda model: setattr(model.gpt_neox.layers[1], "use_parallel_residual", False),
    ],
)
def test_a_change_to_the_callers_model_is_seen(change, task):
    model = tiny("neox").bfloat16()
    before = circuits.patch_heads(model, task).effects
    change(model)
    after = circuits.patch_heads(model, task).effects
    assert np.abs(after - before).max() > 1e-3
    assert_allclose(after, circuits.patch_heads(circuits.load(model), task).effects, atol=1e-6)


@pytest.mark.parametrize("replaced", ["forward", "module"])
def test_a_replacement_is_seen_though_it_has_the_address_of_the_last_one(replaced, task):
    model = tiny("llama")
    mlp = model.model.layers[1].mlp

    def replace_activation(kind):
        if replaced == "module":
            mlp.act_fn = None  # Python is likely to give the next one its address.
            mlp.act_fn = kind()
        else:
            mlp.act_fn.forward = None
            mlp.act_fn.forward = partial(kind.forward, mlp.act_fn)

    for kind in (torch.nn.Tanh, torch.nn.Sigmoid, torch.nn.Softsign):
        replace_activation(kind)
        expected = plain.metric(model(task.clean).logits, task).detach()
        assert_allclose(circuits.ablate(model, task, "L0H0").clean, expected, atol=1e-4)


def test_the_kept_twin_goes_with_the_model(task):
    model = tiny("gpt2")
    circuits.patch_heads(model, task)
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


def test_a_float32_copy_is_announced_once_and_must_fit(task, monkeypatch):
    model = tiny("llama").bfloat16()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [circuits.logit_attribution(model, task).provenance["dtype"] for _ in range(2)] == ["float32"] * 2
    assert ["float32 copy" in str(warning.message) for warning in caught] == [True]
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1000)
    with pytest.raises(CircuitsError, match="a copy of this model in float32 would need"):
        circuits.load(model)


@pytest.mark.parametrize("family", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_gives_the_merged_models_results(family, dtype, task):
    model = adapted(family).to(dtype)
    merged = numbers(copy.deepcopy(model).float().merge_and_unload(), task)
    assert_allclose(numbers(model, task), merged, atol=1e-4)
    assert np.nanmax(np.abs(numbers_of_plain(family) - merged)) > 0.1
    assert circuits.composition(model).provenance["adapters"] == ["default"]


@pytest.mark.parametrize("more", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"use_rslora": True}])
def test_relatives_of_lora(more, task):
    model = adapted(**more)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.detach().mul_(1.3)
    assert_allclose(numbers(model, task), numbers(copy.deepcopy(model).merge_and_unload(), task), atol=1e-4)


def test_only_the_active_adapter_counts(task):
    model, base = with_adapter_added(), numbers_of_plain("llama")
    first = numbers(model, task)
    model.add_adapter(lora(lora_alpha=3), "other")
    assert np.nanmax(np.abs(numbers(model, task) - first)) > 0.1
    model.set_adapter("default")
    assert_allclose(numbers(model, task), first, atol=1e-5)
    model.disable_adapters()
    assert_allclose(numbers(model, task), base, atol=1e-5)
    assert circuits.composition(model).provenance["adapters"] == []


@pytest.mark.parametrize("device_map", [None, ON_DISK])
def test_an_adapters_folder(device_map, task, tmp_path):
    base = saved(tiny("llama"), tmp_path / "base")
    word_tokenizer().save_pretrained(base)
    model = peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(base), lora())
    found = circuits.load(saved(model, tmp_path / "adapter"), device_map=device_map)
    assert_allclose(numbers(found, task), numbers(model.merge_and_unload(), task), atol=1e-4)
    assert found.tokenizer is not None and circuits.composition(found).provenance["adapters"] == [
        str(tmp_path / "adapter")
    ]


def test_an_adapter_that_is_not_whole_or_has_lost_its_base_is_refused(tmp_path):
    base = saved(tiny("llama"), tmp_path / "base")
    folder = saved(peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(base), lora()), tmp_path / "adapter")
    weights = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    (folder / "adapter_model.safetensors").write_bytes(safetensors.torch.save(dict(list(weights.items())[1:])))
    with pytest.raises(CircuitsError, match="lacks 1 of its weights"):
        circuits.load(folder)
    (base / "config.json").unlink()
    with pytest.raises(CircuitsError, match="is an adapter, and needs its base model"):
        circuits.load(folder)
    with pytest.raises(CircuitsError, match="no merged form"):
        circuits.load(
            peft.get_peft_model(tiny("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
        )


@pytest.mark.parametrize("way", ["folder", "object", "dispatched"])
def test_disk_offload_gives_the_same_and_keeps_the_weights_on_disk(way, task, tmp_path):
    model, expected = tiny("llama"), numbers_of_plain("llama")
    if way == "dispatched":
        found = circuits.load(accelerate.dispatch_model(model, ON_DISK, offload_dir=tmp_path))
    else:
        found = circuits.load(saved(model, tmp_path) if way == "folder" else model, device_map=ON_DISK)
    assert_allclose(numbers(found, task), expected, atol=1e-5)
    assert all(weight.is_meta for weight in found.blocks[1].parameters())
    assert circuits.composition(found).provenance["device_map"]["lm_head"] == "disk"


@pytest.fixture(scope="module")
def on_disk(worded):
    return circuits.load(worded, device_map="disk")


@pytest.mark.parametrize("name", ANALYSES)
def test_every_analysis_runs_from_disk_alone(name, usual_result, on_disk, task):
    found = ANALYSES[name](on_disk, task).to_frame()
    expected = usual_result(name).to_frame()
    assert_allclose(found.select_dtypes("number"), expected.select_dtypes("number"), atol=1e-4)


def test_the_command_line_takes_a_device_map(cli, tmp_path):
    folder = saved(tiny("llama"), tmp_path / "model")
    (tmp_path / "map.json").write_text(json.dumps(ON_DISK))
    for spread in ("auto", json.dumps(ON_DISK), tmp_path / "map.json"):
        assert cli.json("heads", folder, "--device-map", spread)["provenance"]["device_map"] == (
            None if spread == "auto" else ON_DISK
        )
    rows = [cli.json("survey", folder, *more)["models"][0] for more in ([], ["--device-map", "disk"])]
    assert rows[0]["weights_sha256"] == rows[1]["weights_sha256"]
    assert "a device map is one of" in cli.error("heads", folder, "--device-map", "everywhere")
    assert "not both" in cli.error("heads", folder, "--device-map", "auto", "--device", "cpu")
    assert "not available" in cli.error("heads", folder, "--device-map", '{"": 7}')


@pytest.mark.parametrize("bits", [8, 4, "dynamic"])
def test_a_quantised_model_allows_hooks_and_refuses_weight_analyses(bits, task, tmp_path):
    if bits == "dynamic":
        with warnings.catch_warnings(action="ignore"):
            model = tiny("llama")
            torch.ao.quantization.quantize_dynamic(model.model, {torch.nn.Linear}, inplace=True)
    else:
        model = quantised(tmp_path, bits)
    reference = Reference(model)
    expected = reference.effect(task, task.clean, reference.resampling(task.corrupt, [(1, 2)]))
    assert_allclose(circuits.ablate(model, task, "L1H2").per_example, expected, atol=1e-3)
    assert (
        np.isnan(circuits.score_heads(model)["copying"]).all() and circuits.reach(model, 16).provenance["quantisation"]
    )
    for analysis in (circuits.composition, circuits.ov_copying, lambda model: circuits.logit_attribution(model, task)):
        with pytest.raises(CircuitsError, match="its weights are quantised"):
            analysis(model)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_a_model_that_the_bridge_computes_differently_is_refused(dtype):
    with pytest.raises(CircuitsError, match="does not reproduce"):
        circuits.load(tiny("gpt2", scale_attn_weights=False), dtype=dtype)


def test_rounding_is_measured_against_float32_and_warns_where_it_hides_the_effects(trained):
    model = circuits.load(trained.folder, dtype="bfloat16")
    task, wide = circuits.induction_task(model), circuits.load(trained.folder, dtype="bfloat16").to(torch.float32)
    with warnings.catch_warnings(action="error"):
        rounded, exact = circuits.patch_heads(model, task), circuits.patch_heads(wide, task)
    noise = np.sqrt(np.mean([(rounded.clean - exact.clean) ** 2, (rounded.corrupt - exact.corrupt) ** 2]))
    assert (
        rounded.provenance["rounding_noise"] == pytest.approx(noise, rel=0.01)
        and exact.provenance["rounding_noise"] is None
    )
    model.b_U.detach().add_(4000)  # It changes no probability, but leaves the logits few bits.
    for analysis in (lambda: circuits.patch_heads(model, task), lambda: circuits.confirm(model)):
        with pytest.warns(CircuitsWarning, match="use float32"):
            analysis()


def test_provenance_records_what_changes_numbers(worded):
    from transformer_lens.model_bridge import TransformerBridge

    model, keys = (
        TransformerBridge.boot_transformers(str(worded), device="cpu"),
        ("tf32", "compatibility_mode", "hooks"),
    )
    assert [circuits.attention(model, "L0H0").provenance[key] for key in keys] == [False, False, []]
    model.enable_compatibility_mode(disable_warnings=True)
    model.add_hook("blocks.1.hook_resid_pre", lambda value, hook: value)
    torch.set_float32_matmul_precision("high")
    try:
        assert [circuits.attention(model, "L0H0").provenance[key] for key in keys] == [True, True, ["blocks.1.hook_in"]]
    finally:
        torch.set_float32_matmul_precision("highest")


def with_extras(folder, extras):
    weights = safetensors.torch.load_file(folder / "model.safetensors") | {name: torch.ones(1) for name in extras}
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    return folder


@pytest.mark.parametrize("extra", ["self_attn.q_proj.weight_scale", "mlp.up_proj.bias", "self_attn.q_norm.weight"])
def test_unused_tensors_that_would_change_the_result_are_refused(extra, tmp_path):
    with pytest.raises(CircuitsError, match=f"1 tensors that its config leaves unused.*{extra}"):
        circuits.load(with_extras(saved(tiny("llama"), tmp_path), [f"model.layers.1.{extra}"]))


@pytest.mark.parametrize("family, key", [("llama", "num_hidden_layers"), ("gpt2", "n_layer")])
def test_a_config_edited_to_fewer_layers_is_refused(family, key, tmp_path):
    config = saved(tiny(family), tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: 2}))
    with pytest.raises(CircuitsError, match="leaves unused"):
        circuits.load(tmp_path)


def test_harmless_extras_load(tmp_path, task):
    extras = ["v_head.summary.weight", "score.weight", "transformer.h.0.attn.masked_bias", "transformer.h.1.attn.bias"]
    found = circuits.load(with_extras(saved(tiny("gpt2"), tmp_path), extras))
    assert_allclose(found(task.clean).detach(), tiny("gpt2")(task.clean).logits.detach(), atol=1e-4)


def test_transformerlenss_older_format_says_how(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"d_model": 32, "n_layers": 2, "n_heads": 4}))
    with pytest.raises(CircuitsError, match="older format.*boot_tl_legacy"):
        circuits.load(tmp_path)


def test_an_adapter_on_offloaded_weights_stays_unmerged_and_exact(task, tmp_path):
    model = with_adapter_added()
    expected = numbers(model, task)
    assert_allclose(numbers(accelerate.dispatch_model(model, ON_DISK, offload_dir=tmp_path), task), expected, atol=1e-4)


def test_a_bridge_that_leaves_out_an_adapter_is_refused(task):
    model = tiny("neox")
    model.add_adapter(lora("neox"))
    with pytest.raises(CircuitsError, match="leaves out an adapter"):
        circuits.patch_heads(build_bridge_from_module(model, type(model).__name__, hf_config=model.config), task)


def test_an_adapter_on_tied_embeddings(task):
    config = peft.LoraConfig(r=4, target_modules=["embed_tokens"], ensure_weight_tying=True, init_lora_weights=False)
    model = peft.get_peft_model(tiny("llama", tie_word_embeddings=True), config).eval()
    assert_allclose(circuits.load(model)(task.clean).detach(), model(task.clean).logits.detach(), atol=1e-4)


def test_the_callers_hooks_keep_their_state(task):
    class Steer:
        strength = 1

        def __call__(self, module, inputs, output):
            self.last = output
            return (self.strength * output[0], *output[1:]) if isinstance(output, tuple) else self.strength * output

    model, steer = tiny("llama"), Steer()
    with model.model.layers[1].mlp.register_forward_hook(steer):
        model(task.clean)
        circuits.patch_heads(model, task)
        steer.strength = 5
        expected = plain.metric(model(task.clean).logits, task).detach()
        assert_allclose(circuits.patch_heads(model, task).clean, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["Qwen3_5ForCausalLM", "Lfm2ForCausalLM", "MixtralForCausalLM", "GPT2LMHeadModel"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_other_families_and_precisions_from_disk(name, dtype, task, tmp_path):
    model = shrunk(name, num_hidden_layers=2)
    expected = circuits.patch_heads(circuits.load(model, dtype=dtype), task).effects
    for given in (model, saved(model, tmp_path)):
        found = circuits.load(given, dtype=dtype, device_map="disk")
        assert_allclose(circuits.patch_heads(found, task).effects, expected, atol=0.05 if dtype == "bfloat16" else 1e-5)
        assert {weight.dtype for weight in found.blocks.parameters() if weight.ndim > 1} == {getattr(torch, dtype)}
