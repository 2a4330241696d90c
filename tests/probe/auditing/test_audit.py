"""The audit's numbers beside plain torch, its examples, its random circuits, and what it does when it is cut short."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import plain
import pytest
import shortened
import torch
from comparisons import own_task
from families import tiny
from gated import Gated
from hypothesis import given
from hypothesis import strategies as st
from reference import Reference

import circuits
from circuits import CircuitsError, CircuitsWarning
from circuits.memory import NotEnoughMemory
from circuits.probe.auditing import specific
from circuits.probe.auditing.audit_examples import divide_examples
from circuits.probe.discovery.circuit_runner import CircuitRunner
from circuits.probe.discovery.graph import Graph, ModelShape
from circuits.probe.discovery.search import Search
from circuits.probe.nodes import Head

pytestmark = pytest.mark.usefixtures("no_trials", "short_search")

NODES = ["L0H1", "L0H3", "MLP0", "L1H2", "MLP1"]


@pytest.fixture(autouse=True)
def few_random_circuits(monkeypatch):
    """`test_planted_circuits.py` has the usual number."""
    monkeypatch.setattr(specific, "RANDOM_CIRCUITS", 4)


@pytest.fixture(scope="module")
def ioi():
    planted = circuits.handbuilt.planted_ioi(disguise=0)
    return planted.model, circuits.Task.from_prompts(planted.model, planted.pairs)


@pytest.fixture(scope="module")
def found(ioi):
    with shortened.short_search():
        return circuits.discover(*ioi)


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_every_figure_is_that_of_plain_hooks(family):
    model, reference = circuits.load(tiny(family, num_hidden_layers=2)), Reference(tiny(family, num_hidden_layers=2))
    task = own_task(model, 8)
    audit = circuits.audit(model, task, NODES, seeds=0)
    checks = {check.name: check for check in audit.checks}

    oracles = {method: Gated(reference, task.clean, task.corrupt, method) for method in ("resample", "mean", "zero")}

    def metric(gate, method="resample"):
        logits = plain.at_positions(oracles[method].logits(gate), task)
        return (logits.gather(-1, task.answers[..., None]) - logits.gather(-1, task.wrong_answers[..., None])).flatten()

    def among(nodes):
        return lambda sender, receiver, _into: float({sender, receiver} <= {"embed", "logits", *nodes})

    whole, empty, alone = metric(lambda *_: 1.0), metric(lambda *_: 0.0), metric(among(NODES))

    def share(amounts):
        return pytest.approx(float(amounts.mean() / (whole - empty).mean()), abs=2e-3)

    assert checks["faithful"].value == share(alone - empty)
    errors = {row["row"]: row["error"] for row in audit.examples}
    assert [errors[row] for row in task.rows] == [share(error) for error in alone - whole]
    assert [abs(row["error"]) for row in audit.examples] == sorted(map(abs, errors.values()), reverse=True)
    for row in audit.nodes[::2]:
        rest = set(NODES) - set(row["without"])
        assert row["loss"] == share(metric(among(rest)) - metric(among(rest - {row["node"]})))
        assert row["loss_alone"] == share(alone - metric(among(set(NODES) - {row["node"]})))
    for row in [row for row in audit.knockouts if row["nodes"]][:2]:
        out = set(row["nodes"])
        assert row["circuit"] == share(metric(among(set(NODES) - out)) - empty)
        assert row["model"] == share(metric(lambda *edge, out=out: float(out.isdisjoint(edge))) - empty)
    for method in ("mean", "zero"):
        nothing = metric(lambda *_: 0.0, method)
        expected = float((metric(among(NODES), method) - nothing).mean() / (whole - nothing).mean())
        assert checks["robust"].measurements[method].value == pytest.approx(expected, abs=2e-3)

    def by_the_others_means(gate):
        oracle = Gated(reference, task.clean, task.corrupt, "position_mean")
        oracle.when_closed = {name: change * 8 / 7 for name, change in oracle.when_closed.items()}
        logits = plain.at_positions(oracle.logits(gate), task)
        return (logits.gather(-1, task.answers[..., None]) - logits.gather(-1, task.wrong_answers[..., None])).mean()

    nothing = by_the_others_means(lambda *_: 0.0)
    expected = float((by_the_others_means(among(NODES)) - nothing) / (whole.mean() - nothing))
    assert checks["robust"].measurements["position_mean"].value == pytest.approx(expected, abs=2e-3)


@given(st.integers(0, 1000), st.integers(4, 60))
def test_a_random_circuit_has_the_same_layers_inputs_and_degrees(seed, size):
    graph, rng = Graph(ModelShape((5, 3, 6), (True, False, True), (False,) * 3, 8)), np.random.default_rng(seed)
    circuit = graph.random_circuit(size, rng)
    heads = [node for node in graph.heads_and_mlps(circuit) if isinstance(node, Head)]
    drawn = specific.with_replaced_nodes(graph, circuit, specific.other_heads(graph, heads, rng))

    def shape(edges):
        """For each node, the layers and inputs at both ends of its edges."""
        of_node = {}
        for edge in map(graph.edge, np.flatnonzero(edges)):
            ends = edge.sender.split("H")[0], edge.receiver.split("H")[0], edge.into
            for side, node in enumerate(edge[:2]):
                of_node.setdefault(node, []).append((side, *ends))
        return sorted(map(sorted, of_node.values()))

    assert shape(drawn) == shape(circuit)
    n_forced = sum(max(0, 2 * n - graph.shape.heads[layer]) for layer, n in Counter(h.layer for h in heads).items())
    assert len(set(heads) & set(graph.heads_and_mlps(drawn))) == n_forced


def audited_rows(audit):
    return sorted(row["row"] for row in audit.examples)


def test_our_circuit_is_tested_on_what_its_search_did_not_see_and_any_other_on_all(ioi, found, tmp_path):
    model, task = ioi
    held_out = found.provenance["held_out_rows"]
    (tmp_path / "circuit.json").write_text(json.dumps(found.to_dict()))
    for ours in (None, found, tmp_path / "circuit.json"):
        audit = circuits.audit(model, task, ours, seeds=0)
        assert audited_rows(audit) == held_out and audit.checks[0].value == pytest.approx(found.faithfulness)
    assert audited_rows(circuits.audit(model, task, found.edges, seeds=0)) == list(task.rows)


def test_a_stored_circuit_is_tested_on_the_rows_that_its_own_search_held_out(ioi, found):
    """A result without hashes may be from a search that split the task in another way."""
    stored, rows = found.to_dict(), [1, 3, 4, 5, 6, 7]
    del stored["provenance"]["searched_prompts"]
    stored["provenance"]["held_out_rows"] = rows
    assert audited_rows(circuits.audit(*ioi, stored, seeds=0)) == rows


def test_the_searched_examples_are_known_in_another_task(ioi, found):
    model, task = ioi
    reordered = task.subset(range(39, -1, -1))
    expected = [row for row in found.provenance["held_out_rows"] if row in reordered.rows]
    assert audited_rows(circuits.audit(model, reordered, found, seeds=0)) == expected
    only_seen = task.subset([at for at, row in enumerate(task.rows) if row not in found.provenance["held_out_rows"]])
    assert "flatter the circuit" in circuits.audit(model, only_seen, found, seeds=0).notes[0]


def test_reversed_pairs_were_seen_and_a_few_shared_ones_are_not_the_training_examples(ioi, found):
    task, held_out = ioi[1], found.provenance["held_out_rows"]
    reversed_pairs = replace(task, clean=task.corrupt, corrupt=task.clean)
    assert len(divide_examples(reversed_pairs, found.provenance, np.random.default_rng(0)).testing) == len(held_out)
    seen = next(at for at, row in enumerate(task.rows) if row not in held_out)
    with_one_seen = task.subset([seen, *(at for at, row in enumerate(task.rows) if row in held_out)])
    examples = divide_examples(with_one_seen, found.provenance, np.random.default_rng(0))
    assert list(examples.testing.rows) == held_out == list(examples.training.rows)


def test_a_search_that_finds_no_faithful_circuit_has_found_nothing_again(ioi, found, monkeypatch):
    monkeypatch.setattr(Search, "_is_enough", lambda _, circuit: bool(circuit.all()))
    assert circuits.audit(*ioi, found, seeds=1).checks[6].status == "not_applicable"


def test_the_examples_that_choose_stand_ins_do_not_test_them(ioi, found):
    for search in ({}, found.provenance):
        examples = divide_examples(ioi[1], search, np.random.default_rng(0))
        fresh = set(np.array(examples.testing.rows)[examples.is_fresh])
        assert fresh == set(examples.testing.rows) - set(examples.choosing.rows) and len(fresh) >= 12


def test_new_searches_resample_the_training_examples_with_seeds_of_their_own(ioi, found, monkeypatch):
    searched, find_circuit = [], Search.find_circuit
    monkeypatch.setattr(Search, "find_circuit", lambda it: searched.append(it.runner.task.rows) or find_circuit(it))
    circuits.audit(*ioi, found, seeds=2)
    training = set(ioi[1].rows) - set(found.provenance["held_out_rows"])
    assert len(set(searched)) == 2 and all(set(rows) < training and len(rows) == len(training) for rows in searched)


def test_a_list_of_heads_keeps_the_mlps_and_does_not_test_them(llama):
    audit = circuits.audit(llama, own_task(llama, 4), ["L0H1", "L1H2"], seeds=0)
    assert [row["node"] for row in audit.nodes] == ["L0H1", "L1H2"] and "To test MLPs too" in audit.notes[-1]
    assert "MLP1" in {row["sender"] for row in audit.edges}
    assert all(row["frequency"] is None for name in ("nodes", "edges") for row in audit.to_dict()[name])


def test_means_by_position_are_not_judged_if_each_prompt_has_its_own_length(toy):
    task = circuits.induction_task(toy)
    _, one_of_each_length = np.unique(task.lengths, return_index=True)
    robust = circuits.audit(toy, task.subset(one_of_each_length), ["L0H0"], seeds=0).checks[5]
    assert robust.status == "not_applicable" and np.isfinite(robust.measurements["zero"].value)


def test_means_by_position_are_no_kinder_where_few_prompts_share_a_length(toy, toy_circuit):
    task, edges = circuits.induction_task(toy, n_sequences=32), toy_circuit.edges
    assert circuits.faithfulness(toy, task, edges, method="position_mean").faithfulness > 0.3
    assert circuits.audit(toy, task, edges, seeds=0).checks[5].high < 0.2


def test_repeated_rows_add_no_evidence(llama):
    task = own_task(llama, 4)
    once, often = (circuits.audit(llama, rows, NODES, seeds=0) for rows in (task, task.subset([0, 1, 2, 3] * 25)))
    assert often.to_frame().equals(once.to_frame()) and "4 different pairs" in " ".join(often.notes)


def test_a_circuit_of_another_task_is_not_audited_on_induction_in_silence(toy):
    circuit = circuits.discover(toy, circuits.induction_task(toy, n_sequences=4))
    with pytest.warns(CircuitsWarning, match="found on a task of your own"):
        circuits.audit(toy, circuit=circuit, seeds=0)


def test_a_wide_interval_fails_and_the_sentence_says_so(llama):
    heads = [f"L{layer}H{head}" for layer in range(3) for head in range(4)][:-1]
    faithful = circuits.audit(llama, own_task(llama, 2), heads, seeds=0).checks[0]
    assert abs(faithful.value - 1) < 0.2 and faithful.status == "fail" and "more examples" in faithful.summary


@pytest.mark.parametrize(
    "circuit, n_runs, done",
    [
        (None, 3, []),
        ("found", 0, []),
        ("found", 2, ["faithful", "consistent"]),
        ("found", 8, ["faithful", "consistent", "minimal", "specific", "robust"]),
    ],
)
def test_ctrl_c_returns_the_checks_that_are_done(circuit, n_runs, done, ioi, found, monkeypatch, tmp_path, cli):
    calls, run = [], CircuitRunner.run

    def interrupted(*arguments, **options):
        calls.append(1)
        if len(calls) == n_runs + 1:
            raise KeyboardInterrupt
        return run(*arguments, **options)

    monkeypatch.setattr(CircuitRunner, "run", interrupted)
    with pytest.warns(CircuitsWarning, match="interrupted"):
        audit = circuits.audit(*ioi, circuit and found)
    assert audit.interrupted and [check.name for check in audit.checks] == done
    saved = circuits.save_result(audit, tmp_path / "audit.json")
    assert circuits.load_result(saved).to_dict() == audit.to_dict()
    assert "interrupted" in cli.text("report", saved, "-o", tmp_path / "audit.html")


def test_the_other_checks_are_kept_if_a_search_does_not_fit(ioi, found, monkeypatch):
    monkeypatch.setattr(Search, "find_circuit", lambda _: (_ for _ in ()).throw(NotEnoughMemory("it needs 9 GB")))
    *others, stable = circuits.audit(*ioi, found).checks
    assert len(others) == 6 and stable.status == "not_applicable" and "9 GB" in stable.summary


def test_nothing_to_audit_and_bad_input(ioi, found):
    model, task = ioi
    for other_task, circuit, why in ((task, [], "no edges"), (replace(task, corrupt=task.clean), found, "the same")):
        with pytest.warns(CircuitsWarning, match=f"no circuit to audit.*{why}"):
            audit = circuits.audit(model, other_task, circuit)
        assert {check.status for check in audit.checks} == {"not_applicable"} and audit.plot()
    with pytest.raises(CircuitsError, match="different pairs"):
        circuits.audit(model, task.subset([0, 0]), found)
    with pytest.raises(CircuitsError, match="seeds"):
        circuits.audit(model, task, found, seeds=-1)


def test_two_audits_are_compared_by_their_checks_and_nodes(ioi, found):
    whole, broken = (circuits.audit(*ioi, nodes, seeds=0) for nodes in (found.nodes, found.nodes[1:]))
    comparison = circuits.compare(whole, broken)
    faithful = next(row for row in comparison.changes if row["name"] == "faithful")
    assert faithful["clear"] and faithful["b"] - faithful["a"] == pytest.approx(broken.checks[0].value - 1, abs=0.01)
    assert "faithful" in comparison.members["passed_checks"]["lost"]
    assert comparison.members["nodes"]["lost"] == [found.nodes[0]]


def test_the_command(cli, toy_verdict, tmp_path):
    (tmp_path / "heads.txt").write_text('["L0H0", "L1H0"]')
    arguments = ["audit", "toy", "--circuit", tmp_path / "heads.txt", "--seeds", 0]
    printed = cli.json(*arguments, "-o", tmp_path / "audit.html", "--csv", tmp_path / "checks.csv")
    assert "passes 5 of 5 checks" in printed["summary"]
    assert set(printed["checks"][0]) == set(toy_verdict.to_dict()["checks"][0])
    assert "circuits audit toy --circuit heads.txt --seeds 0" in (tmp_path / "audit.html").read_text()
    assert len((tmp_path / "checks.csv").read_text().splitlines()) == 8
    text = cli.text("audit", "toy", "--seeds", 1)
    assert "6. Robust. Does it survive another ablation? fail" in text and "the same on both prompts" in text


def test_the_same_seed_gives_the_same_audit_under_any_memory_budget(llama):
    task = own_task(llama, 12)
    first, second = (circuits.audit(llama, task, NODES, seeds=0, memory_mb=mb) for mb in (None, 1))
    assert torch.allclose(
        *(torch.tensor([*a.random_circuits, *(r["loss"] for r in a.nodes)]) for a in (first, second)), atol=1e-3
    )
