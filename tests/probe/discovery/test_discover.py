"""The search, on models whose circuit is known and on random ones."""

import json
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from comparisons import own_task
from families import tiny
from shortened import SHORT_SETTINGS

import circuits
from circuits import CircuitsWarning
from circuits.handbuilt import Copy, Head, Match, build, induction_model, planted, random_planted, rules
from circuits.probe.discovery import holdout, search
from circuits.probe.discovery.circuit_runner import CircuitRunner
from circuits.probe.discovery.edge_gradients import EdgeGradients

pytestmark = pytest.mark.usefixtures("no_trials")


def part_of(task, rows):
    return task.subset(rows)


def dangling(circuit):
    senders, receivers = ({edge[end] for edge in circuit.edges} for end in (0, 1))
    return (senders ^ receivers) - {"embed", "logits"}


def test_the_toy_is_four_edges(toy, toy_circuit):
    circuit = toy_circuit
    assert set(circuit.edges) == {
        ("embed", "L0H0", "v"),
        ("L0H0", "L1H0", "k"),
        ("embed", "L1H0", "v"),
        ("L1H0", "logits", "in"),
    }
    assert (circuit.status, circuit.backups, circuit.labels["L1H0"]) == ("found", (), "induction")
    assert circuit.scores["L1H0", "logits", "in"] == pytest.approx(1) and circuit.faithfulness == pytest.approx(
        1, abs=1e-4
    )
    assert circuits.discover(toy, edges=500).edges == circuit.edges
    found = json.loads(json.dumps(circuit.to_dict(), allow_nan=False))
    assert list(found["edges"][0]) == list(circuit.to_frame()) == ["sender", "receiver", "into", "score"]


def test_a_redundant_head_is_a_backup():
    circuit = circuits.discover(planted("backup", disguise=1).model)
    (kept,) = set(circuit.nodes) & {"L1H0", "L1H1"}
    (other,) = {"L1H0", "L1H1"} - {kept}
    assert len(circuit.backups) == 3 and all(other in edge for edge in circuit.backups)
    assert circuit.conditions["removed"]["faithfulness"] < 0.3  # The two share their feeder.
    assert [row["replaces"] for row in circuit.to_dict()["backups"]] == [[kept]] * 3
    assert circuit.scores[other, "logits", "in"] == pytest.approx(1, abs=0.02)


def test_a_third_of_a_kind_is_found_too():
    model = build({"token": 32, "position": 32, "previous": 32}, [[rules.previous_token(32)], [rules.induction()] * 3])
    circuit = circuits.discover(model)
    (kept,) = set(circuit.nodes) - {"L0H0"}
    replaced = {edge.sender: circuit.replaces[edge] for edge in circuit.backups if edge.receiver == "logits"}
    assert replaced == dict.fromkeys({"L1H0", "L1H1", "L1H2"} - {kept}, (kept,))


def test_a_score_is_the_faithfulness_lost_when_the_edge_is_cut(llama, short_search):
    task = own_task(llama, 8)
    circuit = circuits.discover(llama, task, edges=16)
    assert circuit.provenance["held_out"] == 0
    for edge in circuit.edges[::6]:
        without = circuits.faithfulness(llama, task, set(circuit.edges) - {edge}).faithfulness
        assert circuit.scores[edge] == pytest.approx(circuit.faithfulness - without, abs=1e-3)


def test_a_search_keeps_to_its_budget_of_exact_runs(llama, short_search, monkeypatch):
    counts, run = [], CircuitRunner.run

    def counting(runner, masks, *more, **options):
        counts.extend(mask.any() and not mask.all() for name, mask in masks.items() if name == "circuit")
        return run(runner, masks, *more, **options)

    monkeypatch.setattr(CircuitRunner, "run", counting)
    circuit = circuits.discover(llama, own_task(llama, 8))
    assert 24 < sum(counts) == circuit.provenance["exact_runs"] <= 48 + 24
    assert circuits.discover(llama, own_task(llama, 8), edges=200).provenance["exact_runs"] <= 16 + 8


def test_the_best_edges_of_a_large_circuit_are_cut_and_a_note_says_how_many(llama, few_runs):
    task = own_task(llama, 8)
    circuit = circuits.discover(llama, task, edges=200)
    n_exact = int(re.search(r"scores, (\d+) are from exact runs", repr(circuit))[1])
    assert 11 <= n_exact < circuit.size and not circuit.provenance["exact_scores"]
    for edge in circuit.at(circuit.size)[:n_exact:5]:
        without = circuits.faithfulness(llama, task, set(circuit.edges) - {edge}).faithfulness
        assert circuit.scores[edge] == pytest.approx(circuit.faithfulness - without, abs=1e-4)


def test_edges_into_a_saturated_softmax_get_their_whole_effect(few_runs):
    """Their gradients are nearly 0."""
    circuit = circuits.discover(planted("backup", disguise=1).model, edges=30)
    assert min(circuit.scores.values()) > 0.5 and circuit.provenance["exact_scores"] and circuit.backups
    assert "gradients" not in repr(circuit) and "had runs" not in repr(circuit)


def test_it_says_for_how_many_nodes_it_looked_for_backups(llama, short_search):
    circuit = circuits.discover(llama, own_task(llama, 8), edges=2000)
    assert re.search(rf"backups of [0-3] of the {len(circuit.nodes)} nodes", repr(circuit))


def test_no_backup_edge_is_idle():
    """Two routes need many knock-outs, each of which proposes 48 edges."""
    model = random_planted(40).model
    circuit = circuits.discover(model, circuits.induction_task(model))
    assert circuit.backups and min(circuit.scores[edge] for edge in circuit.backups) > 0.02


def test_the_result_shows_an_example_and_the_accuracy(worded, toy_circuit, short_search):
    model = circuits.load(worded)
    rows = [{"clean": f"{name} gave A to", "corrupt": "C gave B to", "answer": name} for name in ("Mary", "John", "A")]
    task = circuits.Task.from_prompts(model, rows)
    with torch.no_grad():
        logits = model(task.clean)[:, -1]
    task = task.copy_with(answers=torch.stack([logits[0].argmax(), *logits[1:].topk(2).indices[:, 1]])[:, None])
    circuit = circuits.discover(model, task, edges=10, metric="kl")
    top = model.tokenizer.decode(logits[0].argmax())
    assert circuit.accuracy == task.accuracy(model) == pytest.approx(1 / 3)
    assert circuit.example["clean"] == ["<s>", "Mary", " gave", " A", " to"] and circuit.example["predicted"] == [top]
    assert circuit.example["probability"] == pytest.approx([float(logits[0].softmax(-1).max())], abs=1e-5)
    assert "<s>|Mary| gave| A| to" in repr(circuit) and "top token is mostly not the answer" in repr(circuit)
    assert "mostly not" not in repr(toy_circuit)


def test_accuracy_is_searched_by_a_stand_in_and_judged_by_itself(llama, toy, few_runs):
    task = own_task(llama, 8)
    circuit = circuits.discover(llama, task, edges=60, metric="accuracy")
    assert (circuit.metric, circuit.clean) == ("accuracy", 1) and circuit.faithfulness > 0.6
    assert np.count_nonzero(list(circuit.scores.values())) > 40 and "estimated on logprob" in repr(circuit)
    assert circuits.discover(toy, metric="accuracy").scores["L1H0", "logits", "in"] > 0.9


def test_it_searches_in_16_and_64_bits_and_on_answers_of_several_tokens(worded, short_search):
    for dtype in ("bfloat16", "float64"):
        assert circuits.discover(circuits.load("toy", dtype=dtype)).nodes == ("L0H0", "L1H0")
    model = circuits.load(worded)
    words = [("Mary", "John"), ("A", "B"), ("B", "C"), ("John", "A")]
    rows = [{"clean": f"{a} gave to", "corrupt": f"{b} gave to", "answer": [f"{a} said", "C"]} for a, b in words]
    task = circuits.Task.from_prompts(model, rows)
    ample, tight = (circuits.discover(model, task, 30, metric="kl", memory_mb=mb) for mb in (None, 1))
    assert (
        set(ample.edges) == set(tight.edges) and ample.faithfulness > ample.conditions["random"]["faithfulness"] + 0.2
    )


def test_edges_that_did_not_fit_are_no_backups():
    tables = (20.0 * np.diag(np.arange(32) % 4 == own) for own in range(4))
    heads = [Head([Match("token", "previous", table)], Copy("token", "token", 20)) for table in tables]
    model = build({"token": 32, "position": 32, "previous": 32}, [[rules.previous_token(32)], heads])
    circuit = circuits.discover(model, edges=10)
    assert circuit.faithfulness < 0.9 and circuit.backups == ()
    assert circuits.discover(model, edges=1).edges == (("embed", "logits", "in"),)


def test_small_probabilities_and_metrics_without_gradients(short_search):
    model = build(
        {"token": 64, "position": 64, "previous": 64}, [[rules.previous_token(64)], [rules.induction(gain=1)]]
    )
    task = circuits.induction_task(model)
    task = circuits.Task(task.clean, task.corrupt, task.positions, task.answers, 0 * task.answers)

    def outside_torch(logits, part):
        return torch.tensor(np.take_along_axis(logits.numpy(), part.answers.numpy()[..., None], -1).mean((1, 2)))

    for metric in ("prob_diff", "kl", outside_torch):
        assert circuits.discover(model, task, metric=metric).nodes == ("L0H0", "L1H0")


def test_ctrl_c_in_the_first_run(toy, monkeypatch):
    monkeypatch.setattr(CircuitRunner, "run", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
    with pytest.warns(CircuitsWarning, match="interrupted at its start"):
        assert circuits.discover(toy).to_dict()["edges"] == []


def test_the_figures_are_from_examples_that_the_search_never_ran(llama, few_runs, monkeypatch):
    task, seen, differentiate = own_task(llama), set(), CircuitRunner.differentiate

    def noting(runner, examples, *more):
        seen.update(runner.task.rows[index] for index in runner.order[examples])
        return differentiate(runner, examples, *more)

    monkeypatch.setattr(CircuitRunner, "differentiate", noting)
    circuit = circuits.discover(llama, task)
    held = circuit.provenance["held_out_rows"]
    assert len(held) == 6 and seen == set(range(24)) - set(held) and not dangling(circuit)
    again, own = (circuits.faithfulness(llama, part_of(task, sorted(rows)), circuit) for rows in (held, seen))
    assert circuit.conditions["circuit"] == pytest.approx(again.conditions["circuit"], abs=1e-5)
    assert abs(own.faithfulness - 1) <= 0.03 and own.kl < own.empty_kl / 4 and circuit.size < 262 / 2
    assert [row["edges"] for row in circuit.curve if row["faithfulness"] == circuit.faithfulness] == [circuit.size]


def test_too_few_examples_and_repeated_ones_are_not_held_out(toy, short_search):
    task = part_of(circuits.induction_task(toy), [0, 1, 2, 3] * 8)
    circuit = circuits.discover(toy, task)
    assert circuit.provenance["held_out"] == 0 and "only 4 different pairs" in repr(circuit)


def test_a_pair_and_its_reverse_stay_on_one_side(toy):
    task = circuits.induction_task(toy, n_sequences=16)
    clean, corrupt = torch.cat([task.clean, task.corrupt]), torch.cat([task.corrupt, task.clean])
    mirrored = circuits.Task(clean, corrupt, task.positions.repeat(2, 1), task.answers.repeat(2, 1))
    held = holdout.split_examples(mirrored)[1].rows
    assert len(held) == 8 and {(row + 16) % 32 for row in held} == set(held)
    shuffled = circuits.Task(task.clean, task.clean.roll(1, 0), task.positions, task.answers)
    assert len(holdout.split_examples(shuffled)[1]) == 4


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_learned_gates_beat_the_scores_that_they_start_from(name, few_runs, monkeypatch):
    model = circuits.load(tiny(name))
    task = own_task(model, 48)
    monkeypatch.setattr(search.Search, "find_backups", lambda _: None)
    learned = circuits.discover(model, task, edges=40)
    monkeypatch.setattr(search, "learn_ranking", lambda _, ranking, *more: ranking)
    monkeypatch.setattr(search, "balanced", lambda ranking, *more: ranking)
    unlearned = circuits.discover(model, task, edges=40)
    searched = part_of(task, sorted(set(range(48)) - set(learned.provenance["held_out_rows"])))
    ours, theirs = (circuits.faithfulness(model, searched, one) for one in (learned, unlearned))
    assert learned.size <= 40 and not dangling(learned)
    assert abs(ours.faithfulness - 1) < abs(theirs.faithfulness - 1) and ours.kl < 0.8 * theirs.kl


def test_a_real_models_budget_finds_a_planted_circuit_too(few_runs):
    plant = planted("zoo", disguise=0)
    circuit = circuits.discover(plant.model, circuits.induction_task(plant.model, n_sequences=12))
    assert set(circuit.nodes) == {*plant.circuit["induction_heads"], *plant.circuit["previous_token_heads"]}


def test_the_seed_decides_whatever_mode_torch_is_in(llama, short_search):
    task = own_task(llama, 12)
    with torch.inference_mode():
        first = circuits.discover(circuits.load(tiny("llama")), task, 150, 3)
    with torch.no_grad():
        again, other = (circuits.discover(llama, task, 150, seed) for seed in (3, 4))
    assert first.to_dict() == again.to_dict() and set(first.edges) != set(other.edges)
    assert first.provenance["held_out_rows"] == other.provenance["held_out_rows"] != []
    assert all(weight.grad is None for weight in llama.parameters())


def test_a_small_budget_runs_small_batches_to_the_same_end(toy, runs, short_search):
    task = circuits.induction_task(toy, n_sequences=12)
    ample, largest = circuits.discover(toy, task), max(rows for rows, length in runs if length < 64)
    runs.clear()
    tight = circuits.discover(toy, task, memory_mb=1)
    assert set(tight.edges) == set(ample.edges) and largest > 4
    assert max(rows for rows, length in runs if 8 < length <= task.clean.shape[1]) == 1


def test_the_memory_budget_does_not_change_a_learned_circuit(llama, short_search):
    task = own_task(llama, 12)
    ample, tight = (circuits.discover(llama, task, edges=40, memory_mb=mb) for mb in (None, 1))
    assert ample.at(100) == tight.at(100) and ample.scores == pytest.approx(tight.scores, abs=1e-4)


@pytest.mark.parametrize("broken", ["shortcut", "no feeder", "the wrong answers", "no difference"])
def test_a_model_that_does_not_do_the_task_is_not_searched(broken, monkeypatch, tmp_path):
    model = planted("shortcut").model if broken == "shortcut" else induction_model()
    task = circuits.induction_task(model)
    if broken == "no feeder":
        model.blocks[0].attn.W_O.detach().zero_()
    elif broken == "the wrong answers":
        task = circuits.Task(task.clean, task.corrupt, task.positions, task.answers.roll(1, 1), task.answers)
    elif broken == "no difference":
        task = circuits.Task(task.clean, task.clean, task.positions, task.answers)
    monkeypatch.setattr(CircuitRunner, "differentiate", lambda *_: pytest.fail("it searched"))
    with pytest.warns(CircuitsWarning, match="does not do this task"):
        circuit = circuits.discover(model, task)
    assert (circuit.status, circuit.edges, circuit.to_dict()["faithfulness"]) == ("no_behaviour", (), None)
    assert "does not do" in circuit.plot().layout.annotations[0].text
    with pytest.raises(circuits.CircuitsError, match="no circuit to export"):
        circuit.export(tmp_path / "graph.json")


def test_it_says_when_no_circuit_meets_the_goal(llama, few_runs, monkeypatch):
    settings = replace(SHORT_SETTINGS, tolerance=1e-9)
    monkeypatch.setattr("circuits.probe.discovery.discover.Search", partial(search.Search, settings=settings))
    with pytest.warns(CircuitsWarning, match="No faithful circuit was found"):
        circuit = circuits.discover(llama, own_task(llama, 8))
    assert circuit.status == "not_found" and circuit.size < 262 and abs(circuit.faithfulness - 1) < 0.1


@pytest.mark.parametrize("steps", [0, 12])
def test_ctrl_c_returns_the_best_so_far(steps, llama, monkeypatch):
    task, step, done = own_task(llama), EdgeGradients.per_example, []
    with torch.no_grad():
        before = llama(task.clean)

    def interrupted(*given, **options):
        if len(done) == steps:
            monkeypatch.setattr(torch.autograd, "grad", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        done.append(1)
        return step(*given, **options)

    monkeypatch.setattr(EdgeGradients, "per_example", interrupted)
    with pytest.warns(CircuitsWarning, match="interrupted"):
        circuit = circuits.discover(llama, task, edges=30)
    assert circuit.interrupted and circuit.status == "not_found" and 0 < circuit.size <= 30 and not dangling(circuit)
    assert np.isfinite(circuit.faithfulness) and all(circuit.plot(kind).data for kind in ("graph", "curve", "evidence"))
    assert len(set(circuit.scores.values())) > 1
    with torch.no_grad():
        assert torch.equal(llama(task.clean), before)


@pytest.mark.parametrize(
    "options", [{"edges": 0}, {"edges": 2.5}, {"seed": -1}, {"metric": "loss"}, {"task": "pairs.csv"}]
)
def test_bad_arguments(options, toy):
    with pytest.raises(circuits.CircuitsError):
        circuits.discover(toy, **options)
