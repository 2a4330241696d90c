"""Hybrids, experts, latent keys, multipliers and vision-language models, against plain hooks on transformers' own."""

from functools import cache

import comparisons
import numpy as np
import pytest
import torch
from einops.layers.torch import Rearrange
from numpy.testing import assert_allclose
from reference import Reference, after, first
from shrunk import shrunk

import circuits
from circuits import CircuitsError
from circuits.probe.engine.shortcut_check import shortcuts_allowed
from circuits.probe.model.running.open_model import open_model

pytestmark = [pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning"), pytest.mark.usefixtures("no_trials")]
THREE_LAYERS = {"num_hidden_layers": 3}  # Enough, unless kinds of layer take turns.
MODELS = {
    "granite": ("GraniteForCausalLM", THREE_LAYERS),
    "cohere": ("CohereForCausalLM", THREE_LAYERS | {"use_qk_norm": True}),
    "qwen3_next": ("Qwen3NextForCausalLM", {}),
    "qwen3_5": ("Qwen3_5ForCausalLM", {}),
    "lfm2": ("Lfm2ForCausalLM", {}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", THREE_LAYERS),
    "llama4": ("Llama4ForCausalLM", {}),
    "gemma4": ("Gemma4ForCausalLM", {}),
    "gemma4, keys as values": (
        "Gemma4ForCausalLM",
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "gemma4, shared keys": ("Gemma4ForCausalLM", {"num_kv_shared_layers": 2}),
    "gemma3 with vision": ("Gemma3ForConditionalGeneration", {}),
    "mistral3": ("Mistral3ForConditionalGeneration", THREE_LAYERS),
    "falcon_h1": ("FalconH1ForCausalLM", THREE_LAYERS),
    "stablelm, a norm for each head": ("StableLmForCausalLM", THREE_LAYERS | {"qk_layernorm": True}),
}
PARTS = ["sweeps", "scores", "paths", "attribution", "weights", "gates", "text"]
PARTS += ["writes", "steering", "generation", "function_vector"]
REFUSED = {
    ("deepseek_v3", "weights"): "latent or shared",
    ("gemma4, shared keys", "weights"): "latent or shared",
    ("gemma4", "gates"): "read the tokens by a way of their own",
    ("gemma4, shared keys", "gates"): "takes keys and values from an earlier layer",
    ("gemma4, shared keys", "paths"): "takes keys and values from an earlier layer",
}


@cache
def built(name):
    architecture, changes = MODELS[name]
    model = shrunk(architecture, **changes)
    return circuits.load(model), Reference(model)


@pytest.fixture(params=MODELS)
def current(request):
    return request.param, *built(request.param)


@pytest.mark.parametrize("part", PARTS)
def test_results_are_exact_or_refused_with_the_reason(current, part):
    name, *models = current
    if reason := REFUSED.get((name, part)):
        with pytest.raises(CircuitsError, match=reason):
            getattr(comparisons, part)(*models)
    else:
        getattr(comparisons, part)(*models)


def test_the_five_checks(current):
    name, *models = current
    assert comparisons.verdict(*models) == ["composition"] * ((name, "paths") in REFUSED)


def test_the_shortcuts_are_in_use_unless_layers_share_keys(current):
    with open_model(current[1]) as adapter:
        assert shortcuts_allowed(adapter) == ("shared" not in current[0]) and not adapter.has_user_forwards


def test_it_loads_from_its_folder(current, task, tmp_path):
    current[2].model.save_pretrained(tmp_path)
    assert_allclose(circuits.load(tmp_path)(task.clean).detach(), current[2].logits(task.clean), atol=1e-4)


@pytest.mark.parametrize("current", ["qwen3_5", "gemma4", "granite"], indirect=True)
@pytest.mark.parametrize("site", ["q", "k", "v", "mlp"])
def test_other_sites_are_transformers_own_activations(current, site, task):
    name, bridge, reference = current
    block, found = reference.blocks[1], circuits.patch_heads(bridge, task, site=site).per_example[1, 1]
    module = block.mlp if site == "mlp" else getattr(block.self_attn, f"{site}_proj")
    source, width = reference.seen(task.clean, after, module), block.self_attn.head_dim
    mask = torch.zeros_like(source, dtype=torch.bool)
    if site == "mlp":
        mask[:, 1] = True
    else:
        start = 2 * width if (name, site) == ("qwen3_5", "q") else width  # Each query is followed by its gate.
        mask[..., start : start + width] = True
    comparisons.close(found, reference.effect(task, task.corrupt, [after(module, lambda own: source.where(mask, own))]))


def test_the_copying_score_follows_the_multiplier_on_the_logits():
    sixteenth, whole = (
        circuits.score_heads(shrunk("CohereForCausalLM", logit_scale=s))["copying"] for s in (1 / 16, 1.0)
    )
    assert_allclose(16 * sixteenth, whole, rtol=1e-4)


def test_a_layer_without_attention_is_a_marked_row(task, tmp_path):
    model = circuits.load(shrunk("Lfm2ForCausalLM"))
    report = circuits.report(model, n_sequences=4)
    assert np.isnan(report.heads["sink"]).all(1).tolist() == [True, False, True, False]
    assert not report.heads["out_of_reach"].any() and "without attention: layers 0, 2" in repr(report.heads)
    assert "Layers 0, 2 can mix positions without attention" in report.save(tmp_path / "r.html").read_text()
    for result in (report.heads, circuits.patch_heads(model, task), circuits.logit_attribution(model, task)):
        assert [(note.y, note.text) for note in result.plot().layout.annotations] == [
            (0, "no attention"),
            (2, "no attention"),
        ]
    assert np.isfinite(circuits.patch_heads(model, task, site="mlp").effects).all()
    with pytest.raises(CircuitsError, match="no head L2H0: layer 2 has no attention"):
        circuits.ablate(model, task, "L2H0")


def test_the_verdict_says_that_a_convolution_may_feed_the_heads():
    """The toy, with a convolution that writes the previous token in place of the head."""
    model, conv = circuits.load("toy"), torch.nn.Sequential(Rearrange("b p d -> b d p"), torch.nn.ZeroPad1d((1, 0)))
    conv.extend([torch.nn.Conv1d(192, 192, 2, bias=False), Rearrange("b d p -> b p d")])
    conv[2].weight.detach().zero_()[128:, :64, 0] = torch.eye(64)
    model.blocks[0].attn.W_O.detach().zero_()
    block = model.blocks[0].original_component
    block.conv, own = conv, block.forward
    block.forward = lambda stream, **options: (first(own(stream, **options)) + conv(stream),)
    verdict = circuits.confirm(model)
    assert (verdict.verdict, verdict.route, verdict.induction_heads) == ("confirmed", None, ("L1H0",))
    assert verdict.checks[3].status == "not_applicable" and "may do that work" in verdict.checks[3].summary


def test_a_model_that_looks_ahead_is_refused():
    with pytest.raises(CircuitsError, match="not causal"):
        circuits.load(shrunk("Gemma3ForCausalLM", use_bidirectional_attention=True))
