"""Ablations that last through the caller's own code."""

from concurrent.futures import ThreadPoolExecutor

import peft
import plain
import pytest
import torch
from families import tiny
from numpy.testing import assert_allclose

import circuits
from circuits import CircuitsError, Task

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")


def logits(model, tokens):
    with torch.no_grad():
        output = model(tokens)
    return getattr(output, "logits", output)


@pytest.mark.parametrize("bridged", [False, True])
def test_generating_with_a_cache_equals_whole_passes_under_plain_hooks(bridge_and_reference, bridged, task):
    bridge, reference = bridge_and_reference
    model, tokens = bridge if bridged else reference.model, task.clean[:1, :6]
    for _ in range(5):
        zeros = torch.zeros_like(reference.z(tokens, 1))
        last = reference.logits(tokens, [reference.setting(at, [0, 2], zeros) for at in (0, 1)])[:, -1:]
        tokens = torch.cat([tokens, last.argmax(-1)], dim=1)
    options = (
        dict(verbose=False, stop_at_eos=False, use_past_kv_cache=True)
        if bridged
        else dict(eos_token_id=None, use_cache=True)
    )
    with circuits.ablated(model, ["L0H0", "L0H2", "L1H0", "L1H2"]):
        assert model.generate(tokens[:, :6], max_new_tokens=5, do_sample=False, **options).tolist() == tokens.tolist()
        assert_allclose(logits(model, tokens[:, :-1])[:, -1:], last, atol=1e-4)
    assert_allclose(logits(model, tokens), reference.logits(tokens), atol=1e-4)


@pytest.mark.parametrize("nodes", [["L1H2", "MLP0"], ["embed"]])
def test_means_are_those_of_ablate(family, task, nodes):
    expected = circuits.ablate(family[1], task, nodes, method="mean")
    for model in family:
        with circuits.ablated(model, nodes, "mean", reference=task), ThreadPoolExecutor(1) as pool:
            found = plain.metric(pool.submit(logits, model, task.clean).result(), task)
        assert_allclose(found, expected.clean + expected.per_example, atol=1e-4)


def test_a_text_as_reference_and_analyses_inside_the_block(worded, task):
    model, text = circuits.load(worded), [dict(clean="A B C said", corrupt="A B C said", answer="A")]
    with circuits.ablated(model, "L1H2", "mean", reference=Task.from_prompts(model, text)):
        expected = plain.metric(logits(model, task.clean), task)
    with circuits.ablated(model, "L1H2", "mean", reference="A B C said"):
        inside = circuits.patch_heads(model, task)
    assert_allclose(inside.clean, expected, atol=1e-5)
    assert inside.provenance["hooks"] and not circuits.patch_heads(model, task).provenance["hooks"]


def test_everything_is_restored_after_an_exception_also_under_an_adapter(task):
    config = peft.LoraConfig(r=4, target_modules=["o_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny("llama"), config).eval()
    own, expected = logits(model, task.clean), circuits.ablate(model, task, "L1H2", method="zero")
    with pytest.raises(KeyError), circuits.ablated(model, "L1H2"):
        assert_allclose(plain.metric(logits(model, task.clean), task), expected.clean + expected.per_example, atol=1e-4)
        raise KeyError
    assert torch.equal(logits(model, task.clean), own) and not any(one._forward_pre_hooks for one in model.modules())


@pytest.mark.parametrize(
    "options, message", [(dict(method="mean"), "takes a text or a task"), (dict(method="resample"), "one of")]
)
def test_bad_requests(toy, options, message):
    with pytest.raises(CircuitsError, match=message), circuits.ablated(toy, "L0H0", **options):
        pass
    with pytest.raises(CircuitsError, match="what circuits.load returns"), circuits.ablated("gpt2", "L0H0"):
        pass
