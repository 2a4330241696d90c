"""Gates, against plain torch on transformers' own models, and against what they must reduce to."""

import comparisons
import numpy as np
import plain
import pytest
import torch
from families import tiny
from gated import Gated
from numpy.testing import assert_allclose
from peak_memory import Peak
from reference import Reference
from shrunk import shrunk

import circuits
from circuits.probe.discovery import model_graph
from circuits.probe.discovery.circuit_runner import KL, METRIC, CircuitRunner
from circuits.probe.discovery.graph import Graph, ModelShape
from circuits.probe.engine.edge_gates import EdgeGates
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import Head
from circuits.probe.tasks.metrics import METRICS

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
LOGIT_DIFF = METRICS["logit_diff"]


def test_gates_equal_plain_torch(bridge_and_reference):
    comparisons.gates(*bridge_and_reference)


def test_an_mlp_whose_output_has_no_hook_is_a_node_too():
    model = shrunk("GraniteMoeHybridForCausalLM")
    comparisons.gates(circuits.load(model), Reference(model))


def test_a_part_of_a_circuit_starts_at_the_first_layer_that_lost_an_input(llama):
    with open_model(llama) as adapter:
        graph = model_graph.graph_of(adapter)
        circuit = graph.among([Head(0, 1), Head(1, 0), Head(1, 2), Head(2, 3)])
        outs = (Head(0, 1), Head(1, 2), Head(2, 3))
        assert [
            model_graph.first_changed_layer(adapter, circuit, circuit & ~graph.touching([out])) for out in outs
        ] == [0, 1, 2]


def whole_graph_gates(adapter, values, spans=None):
    return EdgeGates(model_graph.gates_for(adapter, model_graph.graph_of(adapter).everything()).subgraph, values, spans)


def test_no_edges_give_the_corrupt_run_and_all_the_clean_one(family, task):
    with open_model(family[1]) as adapter:
        runner = CircuitRunner(adapter, task, LOGIT_DIFF)
        for value, tokens in ((0.0, task.corrupt), (1.0, task.clean)):
            found = comparisons.under_gates(runner, whole_graph_gates(adapter, torch.full((len(runner.graph),), value)))
            comparisons.close(found[:, 0], plain.metric(family[0](tokens).logits, task).numpy())


@pytest.mark.parametrize("family_name", ["gpt2", "llama", "olmo2"], indirect=True)
@pytest.mark.parametrize("keep_z", [False, True])
def test_gates_that_differ_by_position_equal_plain_torch(bridge_and_reference, keep_z, task):
    (bridge, reference), generator = bridge_and_reference, torch.Generator().manual_seed(0)
    spans = torch.randint(3, task.clean.shape, generator=generator)
    with open_model(bridge) as adapter:
        runner = CircuitRunner(adapter, task, LOGIT_DIFF, search_rng=np.random.default_rng(0))
        runner._keep_z = keep_z
        values = torch.rand(3, len(runner.graph), generator=generator) ** 0.3
        found = comparisons.under_gates(runner, whole_graph_gates(adapter, values, spans))
    by_edge = {runner.graph.edge(edge): values[spans, edge, None] for edge in range(len(runner.graph))}
    logits = Gated(reference, task.clean, task.corrupt).logits(lambda *edge: by_edge[edge])
    comparisons.same_metric_and_kl(found, logits, reference, task)


@pytest.mark.parametrize("family_name", ["gpt2", "neox", "gemma2", "olmo2"], indirect=True)
@pytest.mark.parametrize("method", ["position_mean", "mean", "zero"])
def test_what_a_closed_edge_carries_is_that_of_plain_torch(family_name, bridge_and_reference, method):
    model, reference = bridge_and_reference
    task = comparisons.own_task(model, 3)
    graph = Graph(ModelShape([4] * 3, [True] * 3, [family_name == "neox"] * 3, 32))
    edges = {graph.edge(edge) for edge in np.flatnonzero(np.random.default_rng(0).random(len(graph)) < 0.7)}
    oracle = Gated(reference, task.clean, task.corrupt, method)
    logits = (
        oracle.logits(lambda *edge: float(edge in edges)),
        oracle.logits(lambda *_: 0.0),
        reference.logits(task.clean),
    )
    own, empty, clean = (float(plain.metric(each, task).mean()) for each in logits)
    ours, _, theirs = (each[:, -1].log_softmax(-1) for each in logits)
    found = circuits.faithfulness(model, task, edges, method=method)
    assert (found.clean, found.corrupt) == pytest.approx((clean, empty), abs=1e-3)
    assert found.faithfulness == pytest.approx((own - empty) / (clean - empty), abs=2e-3)
    assert found.kl == pytest.approx(float((theirs.exp() * (theirs - ours)).sum(-1).mean()), rel=2e-3)


@pytest.mark.parametrize("method", ["position_mean", "mean", "zero"])
def test_heads_to_keep_are_the_others_ablated_by_that_method(method, llama, task):
    """The prompts differ in length here."""
    kept = [(0, 1), (1, 0), (1, 3), (2, 2)]
    others = [head for head in np.ndindex(3, 4) if head not in kept]
    expected = circuits.ablate(llama, task, others, method=method, metric="kl").effect
    assert circuits.faithfulness(llama, task, kept, method=method).kl == pytest.approx(expected, rel=1e-3)


def test_keeping_z_gives_the_same_gradients_in_less_memory():
    model = circuits.load(tiny("llama", num_hidden_layers=6, num_attention_heads=16, hidden_size=128))
    clean, corrupt = torch.randint(1, 96, (2, 1, 24), generator=torch.Generator().manual_seed(0))
    task, gradients, peaks = circuits.Task(clean, corrupt, [-1], [[1]], [[2]]), [], []
    for memory_mb in (None, 1):
        with open_model(model) as adapter:
            runner = CircuitRunner(adapter, task, LOGIT_DIFF, memory_mb, search_rng=np.random.default_rng(0))
            values = torch.full((len(runner.graph),), 0.7, requires_grad=True)
            with Peak() as peak:
                ((_, measured),) = runner.differentiate(range(1), whole_graph_gates(adapter, values), [METRIC])
                gradients += torch.autograd.grad(measured, values)
        peaks.append(peak.most)
    comparisons.close(gradients[1].numpy(), gradients[0].numpy())
    assert peaks[1] < 0.6 * peaks[0]


@pytest.mark.parametrize("into", "qkv")
def test_one_cut_edge_into_a_head_is_a_path_patch(llama, task, into):
    with open_model(llama) as adapter:
        runner = CircuitRunner(adapter, task, LOGIT_DIFF)
        cut = ~runner.graph.mask([runner.graph.find(Head(0, 1), Head(2, 3), into)])
        effect = runner.run({0: cut})[0][:, METRIC] - runner.clean[:, METRIC]
    comparisons.close(effect, plain.path(llama, task, (0, 1), (2, 3), into))


@pytest.mark.parametrize("name", ["llama", "olmo2", "neox"])
def test_the_gradient_is_that_of_finite_differences(name, task):
    with open_model(circuits.load(tiny(name))) as adapter:
        runner = CircuitRunner(adapter, task, LOGIT_DIFF, search_rng=np.random.default_rng(0))
        whole, generator = runner.graph.everything(), torch.Generator().manual_seed(0)
        values, direction = torch.rand(2, len(whole), generator=generator)

        def measured(values):
            parts = runner.differentiate(range(len(task)), whole_graph_gates(adapter, values), (METRIC, KL))
            return sum(of_part.sum() for _, of_part in parts)

        with torch.enable_grad():
            (slope,) = torch.autograd.grad(measured(values.requires_grad_()), values)
        for way in (direction, direction * (torch.arange(len(whole)) < 12), slope.sign()):
            step = 3e-3 / way.norm() ** 0.5
            expected = (measured(values + step * way) - measured(values - step * way)) / (2 * step)
            assert float(slope @ way) == pytest.approx(float(expected), rel=0.02) and abs(expected) > 0.01


def test_slices_are_used_in_every_family_but_under_a_norm_across_heads(family_name, family):
    with open_model(family[1]) as adapter:
        assert model_graph.can_slice_heads(adapter) == (family_name != "olmo2")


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
