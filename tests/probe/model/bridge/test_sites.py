"""The sites hold the activations that TransformerLens's own hook names give."""

import pytest
import torch
from families import tiny

import circuits
from circuits.probe.model.bridge import adapter as adapter_module
from circuits.probe.model.bridge import layers
from circuits.probe.model.bridge.adapter import Adapter

HOOK_NAMES = {
    "resid": "hook_resid_pre",
    "ln1_out": "attn.hook_in",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "pattern": "attn.hook_pattern",
    "z": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "mlp_in": "hook_resid_mid",
    "mlp": "hook_mlp_out",
    "resid_post": "hook_resid_post",
}


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_each_site_is_the_activation_of_that_hook_name(family):
    bridge = circuits.load(tiny(family))
    tokens = torch.arange(10).reshape(2, 5)
    with torch.no_grad():
        _, cache = bridge.run_with_cache(tokens)
        adapter = Adapter(bridge)
        activations, hooks = adapter.recording((name, 1) for name in HOOK_NAMES)
        adapter.run(tokens, hooks)
    for name, hook_name in HOOK_NAMES.items():
        torch.testing.assert_close(activations[name, 1], cache[f"blocks.1.{hook_name}"], msg=name)


@pytest.mark.parametrize("module", [adapter_module, layers])
def test_the_docstring_lists_every_site(module):
    words = module.__doc__.replace(",", " ").split()
    assert set(layers.SITE_ORDER) <= set(words)
