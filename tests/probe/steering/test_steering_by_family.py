"""Every call of the last step, on every family, against plain hooks on transformers' own model."""

import comparisons
import plain
import pytest
import torch
from families import tiny
from few_shot_models import adding_model, adding_task
from numpy.testing import assert_allclose
from reference import Reference, before

import circuits

pytestmark = [pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning"), pytest.mark.usefixtures("no_trials")]


@pytest.mark.parametrize("part", ["writes", "steering", "function_vector"])
def test_it_equals_plain_hooks(bridge_and_reference, part):
    getattr(comparisons, part)(*bridge_and_reference)


def test_both_kinds_of_model_generate_what_plain_hooks_give(bridge_and_reference):
    bridge, _ = bridge_and_reference
    expected = comparisons.generation(*bridge_and_reference)
    with circuits.steered(bridge, torch.randn(32, generator=torch.manual_seed(0)), layer=1, strength=2):
        for use_cache in (True, False):
            options = dict(do_sample=False, verbose=False, stop_at_eos=False, use_past_kv_cache=use_cache)
            assert bridge.generate(expected[:, :6], max_new_tokens=3, **options).tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits(family_name, dtype, task):
    """The reference runs in those bits too. The bounds are a few roundings of the largest value."""
    model = tiny(family_name).to(getattr(torch, dtype))
    bridge, reference = circuits.load(model, dtype=dtype), Reference(model)
    vector, is_last = torch.randn(32, generator=torch.manual_seed(0)), torch.arange(14) == task.positions[:, 1:]
    rounding = 4 * torch.finfo(model.dtype).eps

    def near(found, expected, scale):
        assert_allclose(found, expected.float(), atol=rounding * float(scale.abs().max()))
        assert expected.abs().max() > 3 * rounding * scale.abs().max()

    stream, logits = reference.seen(task.clean, before, reference.blocks[1]), reference.logits(task.clean)
    found = circuits.activations(
        bridge, task, ["resid1", "embed", "MLP0", "rest0", *(f"L0H{head}" for head in range(4))]
    )
    near(found.pop("resid1")[:, 0], stream[is_last], stream)
    near(sum(found.values())[:, 0], stream[is_last], stream)

    steered = reference.logits(task.clean, [reference.adding(1, 8 * vector, is_last)]).float()
    result = circuits.steer(bridge, task, vector, layers=1, strengths=8)
    assert result.provenance["dtype"] == dtype
    assert result.unsteered.value + result.effects.item() == pytest.approx(
        plain.metric(steered, task).mean().item(), abs=rounding * float(logits.abs().max())
    )

    expected = reference.logits(task.clean, [reference.adding(1, 8 * vector, torch.arange(14) == 13)])
    for steered_model in (model, bridge):
        with circuits.steered(steered_model, vector, layer=1, strength=8), torch.no_grad():
            output = steered_model(task.clean)
        near(getattr(output, "logits", output).float() - logits.float(), expected.float() - logits.float(), logits)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_function_vector_in_16_bits(dtype, tmp_path):
    circuits.save(adding_model(), tmp_path)
    model = circuits.load(tmp_path, dtype=dtype)
    result = circuits.function_vector(model, adding_task(model), heads=1)
    assert (result.provenance["dtype"], result.function_heads, result.accuracy["steered"]) == (dtype, ("L1H0",), 1)
    assert_allclose(result.vector[-2:], [0, 1], atol=0.02)
