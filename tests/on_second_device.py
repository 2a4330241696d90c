"""Every analysis on the stand-in for a GPU, beside the CPU. `test_second_device.py` runs this in its own process."""

import copy
from unittest.mock import patch

import pytest
import torch
from accelerate import dispatch_model
from analyses import EVERY_ANALYSIS, ON_EDGES, numbers
from comparisons import own_task
from families import reading, tiny, word_tokenizer
from numpy.testing import assert_allclose
from second_device import CARD, SecondDevice

import circuits

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")


@pytest.fixture(autouse=True)
def less_work(monkeypatch, short_search):
    """The stand-in is slow, and a few steps of each kind show as much as many."""
    monkeypatch.setattr("circuits.probe.discovery.discover.head_labels", lambda *_: {})  # That is `score_heads`.


def same_numbers(analysis, model, place, task):
    expected = analysis(reading(copy.deepcopy(model)), task)
    with SecondDevice() as device:
        found = analysis(circuits.load(place(model), tokenizer=word_tokenizer()), task)
    assert device.operations > 0
    assert_allclose(numbers(found), numbers(expected), atol=2e-3, rtol=1e-2)


def on_card(model):
    return model.to(CARD)


def spread(model):
    """The embedding and the middle layer stay on the CPU."""
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.norm": CARD, "lm_head": CARD}
    places |= {f"model.layers.{layer}": device for layer, device in enumerate((CARD, "cpu", CARD))}
    with patch("torch.accelerator.empty_cache"):  # The stand-in has no allocator.
        return dispatch_model(model, places, main_device="cpu")


@pytest.mark.parametrize("name", EVERY_ANALYSIS)
def test_every_analysis(name, task):
    same_numbers(EVERY_ANALYSIS[name], tiny("llama"), on_card, task)


@pytest.mark.parametrize("name", ["discover", "faithfulness, zero"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "olmo2"])
def test_edges_in_other_families(family, name, task):
    same_numbers(ON_EDGES[name], tiny(family), on_card, task)


@pytest.mark.parametrize("name", ["discover", "discover, keeping z", "faithfulness, position_mean", "patch_heads"])
def test_a_model_spread_over_two_devices(name, task):
    same_numbers(EVERY_ANALYSIS[name], tiny("llama"), spread, task)


def test_bfloat16():
    model = tiny("llama")
    task = own_task(circuits.load(model), 8)
    expected = circuits.discover(model, task, edges=40)
    with SecondDevice():
        half = circuits.load(tiny("llama"), dtype="bfloat16").to(CARD, print_details=False)
        found = circuits.discover(half, task, edges=40)
    assert found.provenance["dtype"] == "bfloat16" and found.kl < 1.5 * expected.kl < found.empty_kl


def test_the_verdict_searches_there():
    with SecondDevice():
        verdict = circuits.confirm(circuits.handbuilt.planted("backup").model.to(CARD, print_details=False))
    assert (verdict.verdict, set(verdict.induction_heads)) == ("confirmed", {"L1H0", "L1H1"})


def counts_of_a_search(**sizes):
    model = tiny("llama", **sizes)
    task = own_task(circuits.load(model), 8)
    with SecondDevice() as device:
        circuits.discover(model.to(CARD), task, edges=30)
    return device.operations, device.waits


def test_more_heads_cost_no_more_operations_and_more_layers_no_more_waits():
    operations, waits = counts_of_a_search()
    assert counts_of_a_search(num_attention_heads=16)[0] < 1.25 * operations
    assert counts_of_a_search(num_hidden_layers=6)[1] < 1.25 * waits


@pytest.mark.parametrize(
    "mistake",
    [
        lambda on_card: on_card + torch.ones(3),
        lambda on_card: on_card.numpy(),
        lambda on_card: torch.rand(3, device=CARD, generator=torch.Generator()),
    ],
)
def test_the_stand_in_fails_on_a_misplaced_tensor(mistake):
    with SecondDevice(), pytest.raises((RuntimeError, TypeError)):
        mistake(torch.ones(3).to(CARD))


def test_the_stand_in_counts_waits():
    with SecondDevice() as device:
        values = torch.arange(3.0).to(CARD)
        doubled = 2 * values
        assert (device.operations, device.waits) == (1, 0)
        assert (doubled.sum().item(), doubled.tolist(), len(doubled[doubled > 0])) == (6, [0, 2, 4], 2)
    assert device.waits == 3
