"""The numbers of an explanation, measured again with plain hooks on the transformers model."""

import numpy as np
import plain
import pytest
import torch
from families import tiny
from gated import Gated
from reference import Reference, after, first
from shortened import no_trials

import circuits
from circuits.probe.nodes import parse_head
from circuits.probe.tasks.spans import spans_of

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
NODES = ["L0H1", "L0H3", "L1H0", "L1H2", "MLP0", "MLP1"]


class Case:
    """A random model's own predictions, on prompts of two lengths in which two tokens are changed."""

    @no_trials()
    def __init__(self, family):
        model = tiny(family, num_hidden_layers=2)
        self.reference = Reference(model)
        clean = torch.randint(1, 96, (16, 7), generator=torch.Generator().manual_seed(0))
        corrupt = clean.clone()
        corrupt[:, 2:4] = (clean[:, 2:4] + 7) % 96
        positions = 5 + torch.arange(16)[:, None] % 2
        top = [self.reference.logits(ids).argmax(-1).gather(1, positions) for ids in (clean, corrupt)]
        task = circuits.Task(clean, corrupt, positions, top[0], (top[0] + 1) % 96)
        self.explanation = circuits.explain(circuits.load(model), task, NODES, metric="kl")
        held_out = self.explanation.provenance["held_out_rows"]
        self.seen = task.subset([row for row in task.rows if row not in held_out])
        self.task = task.subset(held_out)
        self.spans = spans_of(self.task)
        self.oracle = Gated(self.reference, self.task.clean, self.task.corrupt)
        self.edges = {(row["sender"], row["receiver"], row["into"]): row["spans"] for row in self.explanation.edges}

    def at(self, names, task=None):
        """[example, pos, 1]: 1 in these spans."""
        spans = spans_of(task) if task else self.spans
        return torch.tensor([name in names for name in spans.names])[spans.at][..., None].float()

    def kl(self, gate):
        clean, run = (
            plain.at_positions(logits, self.task).log_softmax(-1)
            for logits in (self.reference.logits(self.task.clean), self.oracle.logits(gate))
        )
        return float((clean.exp() * (clean - run)).sum(-1).mean())

    def faithfulness(self, gate):
        return 1 - self.kl(gate) / self.explanation.empty_kl

    def circuit_without(self, cut):
        """`cut(sender, receiver, into)` gives the spans at which an edge is closed."""
        return self.faithfulness(lambda *edge: (edge in self.edges) * (1 - self.at(cut(*edge))))


@pytest.fixture(scope="module", params=["gpt2", "gemma2", "neox", "olmo2"])
def case(request):
    return Case(request.param)


def close(expected):
    return pytest.approx(expected, abs=2e-3)


def test_the_placed_circuit(case):
    assert sum(map(len, case.edges.values())) < len(case.edges) * len(case.explanation.spans) / 2
    assert case.explanation.kl == close(case.kl(lambda *edge: case.at(case.edges.get(edge, ()))))
    assert case.explanation.empty_kl == close(case.kl(lambda *edge: 0.0))


def test_the_effects_of_a_group_a_node_and_a_link(case):
    explanation = case.explanation
    whole = explanation.conditions["circuit"]["faithfulness"]
    group = max(explanation.groups, key=lambda group: len(group["nodes"]))

    def leaving(nodes):
        return lambda sender, *_: [group["writes"]] * (sender in nodes)

    assert group["effect"] == close(whole - case.circuit_without(leaving(group["nodes"])))
    in_model = case.faithfulness(lambda *edge: 1 - case.at(leaving(group["nodes"])(*edge)))
    assert group["model_effect"] == close(1 - in_model) and abs(group["model_effect"]) > 0.01
    node = next(row for row in explanation.nodes if row["is_exact"])
    without_node = case.circuit_without(lambda sender, *_: [node["writes"]] * (sender == node["node"]))
    assert node["effect"] == close(whole - without_node)

    groups = {group["group"]: group for group in explanation.groups}
    link = next(link for link in explanation.links if link["into"] == "in" and link["sender"] in groups)
    receivers = groups.get(link["receiver"], {"nodes": ["logits"]})["nodes"]
    senders = groups[link["sender"]]["nodes"]
    without = case.circuit_without(
        lambda sender, receiver, _: [link["span"]] * (sender in senders and receiver in receivers)
    )
    assert link["effect"] == close(whole - without)


def test_every_groups_effect_whatever_its_span(case):
    """A run starts at the first span that it cuts, and takes the earlier keys and values from another."""
    whole = case.explanation.conditions["circuit"]["faithfulness"]
    for group in {group["writes"]: group for group in case.explanation.groups}.values():
        without = case.circuit_without(lambda sender, *_, group=group: [group["writes"]] * (sender in group["nodes"]))
        assert group["effect"] == close(whole - without)


def test_the_remainder(monkeypatch):
    monkeypatch.setattr("circuits.probe.explanation.settings.MOST_GROUPS", 1)
    case = Case("llama")
    weak = {row["node"] for row in case.explanation.nodes if row["group"] is None}
    grouped = case.faithfulness(lambda *edge: float(edge in case.edges and not weak & set(edge)))
    whole = case.faithfulness(lambda *edge: float(edge in case.edges))
    assert weak and case.explanation.remainder == pytest.approx(1 - grouped / whole, rel=1e-2)


def test_attention_by_span(case):
    patterns = case.reference.patterns(case.seen.clean)
    at_one_token = [row for row in case.explanation.nodes if row["attention"] and row["writes"] == "END"]
    assert at_one_token
    for row in at_one_token:
        layer, head = parse_head(row["node"])
        from_end = plain.at_positions(patterns[layer][:, head], case.seen)
        for span, share in row["attention"].items():
            assert share == close(float((from_end @ case.at([span], case.seen)).mean()))


def test_the_direct_effect_of_a_head(case):
    reference, task = case.reference, case.seen
    row = next(row for row in case.explanation.nodes if row["attention"] and row["writes"] == "END")
    layer, head = parse_head(row["node"])
    oracle = Gated(reference, task.clean, task.corrupt)
    clean, corrupt = (oracle.writes(layer, reference.z(ids, layer))[1][head] for ids in (task.clean, task.corrupt))
    write = clean - plain.at_positions(corrupt, task).mean(0)

    def without_it(output):
        return (first(output) - write, *output[1:]) if isinstance(output, tuple) else output - write

    lost = -reference.effect(task, task.clean, [after(reference.blocks[-1], without_it)])
    assert row["direct_effect"] == close(np.mean(lost)) and abs(lost).max() > 0.01
