"""Gates, against plain torch on transformers' own models, and against what they must reduce to."""

import comparisons
import numpy as np
import plain
import pytest
import torch
from families import tiny
from numpy.testing import assert_allclose
from reference import Reference
from shrunk import shrunk

import circuits
from circuits.probe.discovery import model_graph
from circuits.probe.discovery.circuit_runner import CircuitRunner
from circuits.probe.engine.experiment import Experiment
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import Head
from circuits.probe.tasks.metrics import METRICS

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
LOGIT_DIFF = METRICS["logit_diff"]


def test_gates_equal_plain_torch(family):
    comparisons.gates(family[1], Reference(family[0]))


def test_an_mlp_whose_output_has_no_hook_is_a_node_too():
    model = shrunk("GraniteMoeHybridForCausalLM")
    comparisons.gates(circuits.load(model), Reference(model))


def test_no_edges_give_the_corrupt_run_and_all_the_clean_one(family, task):
    """Through the gates themselves, side by side in one batch of the engine."""
    with open_model(family[1]) as adapter:
        whole = model_graph.graph_of(adapter).everything()
        both = {value: model_graph.gates_for(adapter, whole, torch.full((len(whole),), value)) for value in (0.0, 1.0)}
        outcome = Experiment(adapter, task, LOGIT_DIFF, "denoise").run(both)
    with torch.no_grad():
        for value, tokens in ((0.0, task.corrupt), (1.0, task.clean)):
            comparisons.close(outcome[value].values, plain.metric(family[0](tokens).logits, task).numpy())


@pytest.mark.parametrize("into", "qkv")
def test_one_cut_edge_into_a_head_is_a_path_patch(llama, task, into):
    with open_model(llama) as adapter:
        runner = CircuitRunner(adapter, task, LOGIT_DIFF, None)
        cut = ~runner.graph.mask([runner.graph.find(Head(0, 1), Head(2, 3), into)])
        effect = (runner.run({0: cut})[0] - runner.clean)[:, 0]
    comparisons.close(effect, plain.path(llama, task, (0, 1), (2, 3), into))


@pytest.mark.parametrize("name", ["llama", "olmo2", "neox"])
def test_the_gradient_is_that_of_finite_differences(name, task):
    with open_model(circuits.load(tiny(name))) as adapter:
        runner = CircuitRunner(adapter, task, LOGIT_DIFF, None, search_batch_positions=100)
        whole, generator = runner.graph.everything(), torch.Generator().manual_seed(0)
        values, direction = torch.rand(2, len(whole), generator=generator)

        def measured(values):
            return runner.measure(0, model_graph.gates_for(adapter, whole, values)).sum()

        with torch.enable_grad():
            (slope,) = torch.autograd.grad(measured(values.requires_grad_()), values)
        for way in (direction, direction * (torch.arange(len(whole)) < 12), slope.sign()):
            step = 3e-3 / way.norm() ** 0.5
            expected = (measured(values + step * way) - measured(values - step * way)) / (2 * step)
            assert float(slope @ way) == pytest.approx(float(expected), rel=0.02) and abs(expected) > 0.01


def test_slices_are_used_where_they_hold_and_not_under_a_norm_across_heads():
    for name, sliced in (("qwen3", True), ("olmo2", False)):
        with open_model(circuits.load(tiny(name))) as adapter:
            assert model_graph.gates_for(adapter, model_graph.graph_of(adapter).everything()).sliced == sliced


def test_parallel_blocks_have_no_edge_from_their_heads_to_their_mlp(task):
    sizes = {name: circuits.faithfulness(tiny(name), task, []).provenance["edges"] for name in ("gpt2", "neox")}
    assert sizes == {"gpt2": 262, "neox": 262 - 3 * 4}
    with pytest.raises(circuits.CircuitsError, match="no edge from L1H0 to MLP1"):
        circuits.faithfulness(tiny("neox"), task, [("L1H0", "MLP1", "in")])


def test_a_stream_that_is_not_additive_is_refused(task):
    model = circuits.load(tiny("llama"))
    model.add_hook("blocks.1.hook_resid_post", lambda value, hook: value / value.norm(dim=-1, keepdim=True))
    for analysis in (circuits.discover, lambda *given: circuits.faithfulness(*given, [])):
        with pytest.raises(circuits.CircuitsError, match="not a plain sum"):
            analysis(model, task)


def test_a_callers_hook_on_the_keys_is_seen(task):
    model, scaled = circuits.load(tiny("llama")), tiny("llama")
    model.add_hook("blocks.1.attn.hook_k", lambda value, hook: 3 * value)
    scaled.model.layers[1].self_attn.k_proj.weight.detach().mul_(3)
    kept = ["L0H0", "L1H1", "L1H2", "L2H0"]
    found, expected, unhooked = (circuits.faithfulness(one, task, kept).kl for one in (model, scaled, tiny("llama")))
    assert_allclose(found, expected, rtol=1e-3)
    assert not np.isclose(found, unhooked, rtol=1e-2)
