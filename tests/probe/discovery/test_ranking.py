"""One ranking for every size, against MIB's procedure in plain Python."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shortened
import torch
from comparisons import own_task

import circuits
from circuits import CircuitsError
from circuits.probe.discovery import circuit as circuit_module
from circuits.probe.discovery import circuit_input, graph_files
from circuits.probe.discovery.graph import Graph, ModelShape

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
TOY_SCORES = {
    "input->logits": 0.01,
    "input->a0.h0<v>": 0.9,
    "a0.h0->a1.h0<k>": -0.8,
    "input->a1.h0<v>": 0.7,
    "a1.h0->logits": 0.6,
    "input->a0.h0<q>": 0.02,
}


@pytest.fixture(scope="module")
def searched(llama):
    task = own_task(llama, 8)
    with shortened.short_search():
        return task, circuits.discover(llama, task, edges=30)


def mib_circuit(scores, size):
    """The top edges by absolute score. Then edges are dropped until every node both receives and sends."""
    kept = set(sorted(scores, key=lambda name: -abs(np.float32(scores[name])))[:size])
    while True:
        ends = {name: name.split("<")[0].split("->") for name in kept}
        senders, receivers = ({pair[end] for pair in ends.values()} for end in (0, 1))
        alive = senders & receivers | {"input", "logits"}
        if (pruned := {name for name in kept if set(ends[name]) <= alive}) == kept:
            return kept
        kept = pruned


def eap_name(edge):
    def node(name):
        return {"embed": "input"}.get(name) or name.replace("MLP", "m").replace("L", "a").replace("H", ".h")

    return f"{node(edge.sender)}->{node(edge.receiver)}" + ("" if edge.into == "in" else f"<{edge.into}>")


def exported_scores(circuit, path):
    circuit.export(path)
    return {name: edge["score"] for name, edge in json.loads(path.read_text())["edges"].items()}


def test_mibs_top_k_of_the_export_are_our_circuits(searched, tmp_path, runs):
    _, circuit = searched
    scores = exported_scores(circuit, tmp_path / "graph.json")
    assert min(scores.values()) > 0  # So signed and absolute scores rank alike.
    for size in range(0, 270, 3):
        assert set(map(eap_name, circuit.at(size))) == mib_circuit(scores, size)
        assert set(circuit.at(size)) <= set(circuit.at(size + 1)) and len(circuit.at(size)) >= min(size, 262) - 4
    assert set(circuit.at(30)) == set(circuit.at(circuit.size)) == set(circuit.edges) and not runs


def test_the_curve_and_its_areas_are_mibs(searched, llama):
    task, circuit = searched
    sizes = [int(share * 262) for share in SHARES]
    assert [row["edges"] for row in circuit.curve] == sorted({*sizes, circuit.size})
    curve = [circuits.faithfulness(llama, task, circuit, edges=size).faithfulness for size in sizes]
    widths = np.diff(SHARES)
    cmd = sum(width * (abs(1 - a) + abs(1 - b)) / 2 for width, a, b in zip(widths, curve, curve[1:], strict=False))
    cpr = sum(width * (a + b) / 2 for width, a, b in zip(widths, curve, curve[1:], strict=False))
    assert (circuit.cmd, circuit.cpr) == pytest.approx((cmd, cpr), abs=1e-4)


def test_a_saved_result_keeps_the_top_and_says_where_that_ends(searched, llama, tmp_path, monkeypatch):
    task, circuit = searched
    monkeypatch.setattr(circuit_module, "STORED_EDGES", 100)
    path = circuits.save_result(circuit, tmp_path / "circuit.json")
    loaded = circuits.load_result(path)
    assert loaded.at(100) == circuit.at(100) and loaded.replaces == circuit.replaces
    assert circuits.faithfulness(llama, task, path, edges=60).size == len(circuit.at(60))
    for too_many in (lambda: loaded.at(101), lambda: circuits.faithfulness(llama, task, path, edges=101)):
        with pytest.raises(CircuitsError, match="only its top 100 edges"):
            too_many()
    assert mib_circuit(exported_scores(loaded, tmp_path / "graph.json"), 60) == set(map(eap_name, circuit.at(60)))


def test_a_result_from_before_rankings_says_so_and_still_exports(tmp_path):
    old = circuits.load_result(Path(__file__).parents[2] / "stored/result-v1/Circuit.json")
    with pytest.raises(CircuitsError, match="holds no ranking"):
        old.at(2)
    assert mib_circuit(exported_scores(old, tmp_path / "graph.json"), old.size) == set(map(eap_name, old.edges))
    assert np.isnan([old.cmd, old.cpr, old.accuracy]).all() and old.plot("curve").data


def rows_with_scores():
    edges = [("embed", "logits", "in"), ("embed", "L0H0", "v"), ("L0H0", "L1H0", "k"), ("embed", "L1H0", "v")]
    edges += [("L1H0", "logits", "in"), ("embed", "L0H0", "q")]
    return [(*edge, score) for edge, score in zip(edges, TOY_SCORES.values(), strict=True)]


def test_the_top_of_anybodys_ranking(toy, tmp_path):
    frame = pd.DataFrame(rows_with_scores(), columns=["Sender", "Receiver", "Into", "Score"])
    frame.to_csv(tmp_path / "scores.csv", sep=";", decimal=",")
    unmarked = {name: {"score": score, "in_graph": False} for name, score in (TOY_SCORES | {"input->m0": 5}).items()}
    in_order = sorted(TOY_SCORES, key=lambda name: -abs(TOY_SCORES[name]))
    forms = [{"edges": unmarked}, TOY_SCORES, list(TOY_SCORES.items()), rows_with_scores(), frame, in_order]
    task = circuits.induction_task(toy)
    for given in (*forms, tmp_path / "scores.csv"):
        found = circuits.faithfulness(toy, task, given, edges=4)
        assert (found.size, found.faithfulness) == (4, pytest.approx(1, abs=1e-4)), given
    dangling = circuits.faithfulness(toy, task, TOY_SCORES, edges=3)
    assert dangling.size == 0 and "less 3 that lie on no path" in repr(dangling)
    assert circuits.faithfulness(toy, task, TOY_SCORES, edges=1000).size == 6


TOY = Graph(ModelShape([1, 1], [False] * 2, [False] * 2, 8))
TOP_FOUR = {row[:3] for row in rows_with_scores()[1:5]}
TABLE = pd.DataFrame(rows_with_scores(), columns=["sender", "receiver", "into", "score"])


def read(given, size):
    read = circuit_input.read_circuit(TOY, given, size)
    circuit, notes = read.edges, read.notes
    return set(map(TOY.edge, np.flatnonzero(circuit))), " ".join(notes)


@pytest.mark.parametrize(
    "given",
    [
        *(TABLE.rename(columns={"score": name}) for name in ("scores", "Importance", "eap_score", "attr")),
        TABLE.assign(score_low=1.0),
        TABLE.rename(columns={"score": "effect"}).assign(effect_low=1.0),
        TABLE.rename(columns={"score": "attrs"}).assign(attr_method="EAP", is_mlp=False),
        [(sender, receiver, None if into == "in" else into) for sender, receiver, into, _ in rows_with_scores()[1:]],
        TABLE.reset_index().iloc[1:].drop(columns="score"),
        pd.DataFrame(TOY_SCORES.items(), columns=["Edge", "effect"]),
        pd.Series(TOY_SCORES),
        TOY_SCORES.items(),
        np.array(rows_with_scores()),  # Its scores are text.
        list(zip(TOY_SCORES, torch.tensor(list(TOY_SCORES.values())), strict=True)),
        [(*edge, torch.tensor(score)) for *edge, score in rows_with_scores()],
        [(tuple(edge), np.float32(score)) for *edge, score in rows_with_scores()],
        [(*row, False) for row in rows_with_scores()],
    ],
)
def test_scores_are_read_however_they_are_held(given):
    assert read(given, 4)[0] == TOP_FOUR


def test_a_mask_is_read_as_one_and_a_tie_is_told():
    assert read([(*row[:3], int(row[:3] in TOP_FOUR)) for row in rows_with_scores()], None)[0] == TOP_FOUR
    assert read([(*row[:3], 1, row[:3] in TOP_FOUR) for row in rows_with_scores()], None)[0] == TOP_FOUR
    for scored in (TABLE.assign(score=[0, 1] * 3), [(*row[:3], 0.0) for row in rows_with_scores()]):
        assert len(read(scored, None)[0]) == 6
    assert "6 edges tie" in read(TABLE.assign(score=1.0), 4)[1] and "tie" not in read(TABLE, 4)[1]


@pytest.mark.parametrize(
    "given, options, message",
    [
        (["L0H0", "L1H0"], {"edges": 2}, "a list of nodes"),
        ({"edges": {"input->logits": {"in_graph": True}}}, {"edges": 2}, "have no score"),
        ({"input->logits": "high"}, {"edges": 2}, "must be a number, not 'high'"),
        ({"input->logits": float("nan")}, {"edges": 2}, "must be a number"),
        (TOY_SCORES | {"input->a1.h0<q>": 0, "input->a1.h0<k>": 0}, {"edges": 7}, "fewer than 7 of these"),
        (TABLE.rename(columns={"score": "rank"}), {"edges": 2}, "whether to rank these edges by rank"),
        (TABLE.rename(columns={"score": "kl_score"}).assign(scores=1), {"edges": 2}, "by klscore or scores"),
        (TABLE.assign(score=np.nan), {"edges": 2}, "must be a number"),
        (TABLE.drop(columns="score").assign(in_graph=True), {"edges": 2}, "have no score"),
        (["input->logits", ("a1.h0->logits", 0.5)], {"edges": 1}, "have no score"),
        ([{"edge": "input->logits"}, {"edge": "a1.h0->logits", "effect": 1}], {"edges": 1}, "have no score"),
        (set(TOY_SCORES), {"edges": 2}, "a set has no order"),
        (TOY_SCORES, {}, "say how many of its top edges"),
        (TOY_SCORES, {"edges": -1}, "edges must be"),
        ([], {"method": "median"}, "method must be"),
    ],
)
def test_what_is_no_ranking_is_refused(given, options, message, toy):
    with pytest.raises(CircuitsError, match=message):
        circuits.faithfulness(toy, circuits.induction_task(toy), given, **options)


@pytest.mark.slow
def test_the_export_of_forty_layers_of_forty_heads_is_read(tmp_path, monkeypatch):
    graph = Graph(ModelShape([40] * 40, [True] * 40, [False] * 40, 5120))
    ranking = graph.ranking(np.random.default_rng(0).random(len(graph)))
    graph_files.write_graph_file(tmp_path / "graph.json", graph, ranking, graph.top_circuit(ranking, 1000))
    monkeypatch.setattr(circuit_input, "MAX_MB", 1)  # The limit follows the model.
    found = circuit_input.read_circuit(graph, tmp_path / "graph.json", 5000).edges
    assert found.sum() > 4900 and (found == graph.top_circuit(ranking, 5000)).all()
