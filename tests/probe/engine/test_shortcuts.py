"""The shortcuts are used where they are exact, and nowhere else."""

from dataclasses import replace
from functools import partial

import plain
import pytest
import torch
from families import tiny
from numpy.testing import assert_allclose

import circuits
from circuits.probe.engine import driver
from circuits.probe.engine.shortcut_check import shortcuts_allowed
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running import readout
from circuits.probe.model.running.open_model import open_model

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
MIXERS = {
    "running sum": lambda x: x.cumsum(1),
    "far back": lambda x: x + torch.nn.functional.pad(x, (0, 0, 10, 0))[:, : x.shape[1]],
    "ahead": lambda x: x + x.roll(-1, 1),
    "mean": lambda x: x - x.mean(1, keepdim=True),
}


def allowed(model):
    with open_model(model) as adapter:
        return shortcuts_allowed(adapter)


@pytest.mark.parametrize("layer", range(3))
@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("part", ["mlp", "ln2"])
def test_a_module_that_mixes_positions_gets_whole_runs(task, layer, mixer, part):
    model = circuits.load(tiny("llama"))
    assert allowed(model)  # What was found before the change must not be relied on.
    module = getattr(model.blocks[layer], part).original_component
    own = module.forward
    module.forward = lambda x: MIXERS[mixer](own(x))
    assert_allclose(circuits.patch_heads(model, task).per_example, plain.sweep(model, task), atol=1e-4)


@pytest.mark.parametrize("where", ["module", "class", "decorated"])
def test_a_forward_of_the_users_is_checked_again_though_it_looks_the_same(task, where, monkeypatch):
    """A function can read a setting, and a new one can get the address of one that is gone."""
    model, mixers = circuits.load(tiny("llama")), []
    activation = model.blocks[1].mlp.original_component.act_fn
    original = type(activation).forward

    def forward(self, x):
        return original(self, mixers[0](x) if mixers else x)

    if where == "module":
        activation.forward = partial(forward, activation)
    else:
        monkeypatch.setattr(type(activation), "forward", torch.no_grad()(forward) if where == "decorated" else forward)
    assert allowed(model)
    mixers.append(MIXERS["ahead"])
    assert_allclose(circuits.patch_heads(model, task).per_example, plain.sweep(model, task), atol=1e-4)


@pytest.mark.parametrize("analysis", [circuits.ablate, circuits.faithfulness])
def test_the_result_says_when_a_long_prompt_showed_that_the_shortcuts_do_not_hold(task, analysis):
    model = circuits.load(tiny("llama"))
    assert analysis(model, task, ["L1H1"]).provenance["slow_paths"] == []
    mlp = model.blocks[1].mlp.original_component
    forward = mlp.forward
    mlp.forward = lambda x: MIXERS["far back"](forward(x))
    assert allowed(model)  # The check's prompt is shorter than the module's reach.
    (sentence,) = analysis(model, task, ["L1H1"]).provenance["slow_paths"]
    assert "reads positions that shortcuts skip" in sentence


def test_a_hook_on_the_last_position_sees_the_prompts_whole(task):
    model = circuits.load(tiny("gpt2"))
    last = lambda length: (torch.arange(length) == length - 1)[:, None]  # noqa: E731
    model.add_perma_hook("blocks.1.hook_resid_pre", lambda value, hook: value + value.flip(2) * last(value.shape[1]))
    assert_allclose(circuits.patch_heads(model, task).per_example, plain.sweep(model, task), atol=1e-4)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError, RuntimeError])
def test_running_out_of_memory_in_the_trial_is_not_remembered(task, monkeypatch, error):
    def failing(*_):
        raise error("can't allocate memory")

    model = circuits.load(tiny("gpt2"))
    with monkeypatch.context() as patch:
        patch.setattr(driver, "following_plan", failing)
        with pytest.raises(circuits.CircuitsError, match="memory ran out"):
            circuits.patch_heads(model, task)
    assert allowed(model) and circuits.patch_heads(model, task).provenance["slow_paths"] == []


@pytest.mark.parametrize("metric", ["logprob", "accuracy"])
def test_the_softmax_in_stretches_is_the_whole_softmax(task, monkeypatch, metric):
    monkeypatch.setattr(readout, "_LOGITS_PER_CHUNK", 1)
    model = circuits.load(tiny("phi", vocab_size=900))
    model.b_U.detach()[256:512] = -torch.inf
    with torch.no_grad():
        clean, corrupt = (plain.at_positions(model(tokens), task) for tokens in (task.clean, task.corrupt))
    answers = torch.stack([clean[:, 0].argmax(-1), torch.tensor([0, 512, 899])], dim=1)
    found = circuits.ablate(model, replace(task, answers=answers), "L0H0", metric=metric)
    for values, logits in ((found.clean, clean), (found.corrupt, corrupt)):
        logprobs = logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0]
        expected = logprobs if metric == "logprob" else (logits.argmax(-1) == answers).float()
        assert_allclose(values, expected.mean(1), atol=1e-5)


@pytest.mark.parametrize("error, chunked", [(3e-4, True), (0.05, False)])
def test_a_trial_tells_rounding_from_a_fault_and_the_result_says_when_it_ran_whole(error, chunked, monkeypatch):
    """The model is said to amplify rounding as SmolLM2 does, whose real trial is among the slow tests."""
    model = circuits.load(tiny("llama", max_position_embeddings=300))
    final_stream = Adapter.final_stream

    def inexact(self, *arguments, cache=None, **options):
        return final_stream(self, *arguments, cache=cache, **options) * (1 if cache is None else 1 + error)

    monkeypatch.setattr(Adapter, "final_stream", inexact)
    monkeypatch.setattr(capabilities, "_amplified_rounding", lambda adapter: 1e-4)
    found = circuits.reach(model, [300], n_sequences=1)
    assert (found.provenance["slow_paths"] == []) == chunked != ("ran whole" in repr(found))
