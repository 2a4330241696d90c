"""Anybody's circuit, however it is given."""

import json

import numpy as np
import pandas as pd
import plain
import pytest
import torch
from families import tiny

import circuits
from circuits import CircuitsError
from circuits.handbuilt import planted

TOY = [("embed", "L0H0", "v"), ("L0H0", "L1H0", "k"), ("embed", "L1H0", "v"), ("L1H0", "logits", "in")]
THEIRS = ["input->a0.h0<v>", "a0.h0->a1.h0<k>", "input->a1.h0<v>", "a1.h0->logits"]
quietly = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")


@pytest.fixture(scope="module")
def repeats(toy):
    return circuits.induction_task(toy, n_sequences=8)


def graph_file(**changes):
    edges = {name: {"score": 1, "in_graph": name in THEIRS} for name in (*THEIRS, "input->logits", "input->m0")}
    config = {"n_layers": 2, "n_heads": 1, "parallel_attn_mlp": False, "d_model": 192}
    return {"cfg": config, "nodes": {"input": {"in_graph": True}}, "edges": edges} | changes


def test_the_toys_four_edges_are_enough_and_each_is_needed(toy, repeats):
    found = circuits.faithfulness(toy, repeats, TOY)
    assert (found.size, found.faithfulness, found.kl) == (4, pytest.approx(1, abs=1e-4), pytest.approx(0, abs=1e-4))
    assert found.conditions["removed"]["faithfulness"] == pytest.approx(0, abs=1e-4)
    assert all(circuits.faithfulness(toy, repeats, TOY[:at] + TOY[at + 1 :]).faithfulness < 0.3 for at in range(4))
    assert circuits.faithfulness(toy, repeats, []).faithfulness == 0
    assert len(found.to_frame()) == 4 and found.plot().data and json.dumps(found.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    "given",
    [
        [[sender.lower(), f" {receiver}", into.upper()] for sender, receiver, into in TOY] * 2,
        [{"Sender": sender, "Receiver": receiver, "Into": into, "score": 0} for sender, receiver, into in TOY],
        pd.DataFrame([*TOY[:3], ("L1H0", "logits", None)], columns=["sender", "receiver", "into"]),
        {("embed", (0, 0), "v"), ("0.0", "1.0", "key"), ("input", "a1.h0", "v"), ("L1H0", "logits")},
        np.array(TOY),
        THEIRS,
        graph_file(),
    ],
)
def test_other_ways_to_write_it(given, toy, repeats):
    found = circuits.faithfulness(toy, repeats, given)
    assert (found.size, found.faithfulness) == (4, pytest.approx(1, abs=1e-4))


def test_files(toy, toy_circuit, repeats, tmp_path):
    circuit = toy_circuit
    circuit.export(tmp_path / "theirs.json")
    (tmp_path / "ours.json").write_text(json.dumps(circuit.to_dict(), indent=2), encoding="utf-8-sig")
    written = json.loads((tmp_path / "theirs.json").read_text())
    assert written["cfg"] == graph_file()["cfg"] and len(written["edges"]) == 12
    assert {name for name, edge in written["edges"].items() if edge["in_graph"]} == set(THEIRS)
    assert written["nodes"] == {name: {"in_graph": True} for name in ("input", "a0.h0", "a1.h0", "logits")}
    (tmp_path / "list.json").write_text(json.dumps(TOY))
    (tmp_path / "ours.csv").write_text("My edges\n" + circuit.to_frame().to_csv(sep=";") + ";;;;\n")
    marked = [*(f"{','.join(edge)},TRUE" for edge in TOY), "embed,logits,in,FALSE"]
    (tmp_path / "whole.csv").write_text("\n".join(["sender,receiver,into,In_graph", *marked]))
    for given in (circuit, str(tmp_path / "ours.json"), *tmp_path.iterdir()):
        assert circuits.faithfulness(toy, repeats, given).size == 4


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([("L1H0", "L0H0", "k")], "no edge from L1H0 to L0H0"),
        ([("L0H0", "L1H0")], "into q, k or v of L1H0"),
        ([("L0H0", "logits", "k")], 'into "in" of logits'),
        ([("L0H0", "embed", "in")], "can only send"),
        ([("embed", "MLP0", "in")], "has no MLP0"),
        (["L0H0", "L5H0"], "has no L5H0"),
        (["L0H0", "L1X0"], "L1X0"),
        ("missing.json", "cannot read missing.json"),
        (7, "not 7"),
        ({"nodes": {}}, "holds `edges`"),
        (graph_file(cfg={"n_layers": 12}), "another model: its n_layers is 12"),
        (graph_file(edges={"input->logits": {"score": 1}}), "in_graph"),
        (graph_file(nodes={"a0.h0": {"in_graph": True, "neurons": [1, 0]}}), "only some neurons of a0.h0"),
    ],
)
def test_what_is_no_circuit_of_this_model_is_refused(given, message, toy, repeats):
    with pytest.raises(CircuitsError, match=message):
        circuits.faithfulness(toy, repeats, given)


def test_a_circuit_of_another_shape_of_model_is_refused(toy_circuit, repeats, tmp_path):
    for given in (toy_circuit, circuits.save_result(toy_circuit, tmp_path / "toy.json")):
        with pytest.raises(CircuitsError, match="another model"):
            circuits.faithfulness(planted("zoo").model, repeats, given)


def test_the_controls_interval_covers_their_draw(toy, repeats):
    """Four random edges of the toy's twelve do very different things, though each does the same on every example."""
    rows = [circuits.faithfulness(toy, repeats, TOY, seed=seed).conditions["random_removed"] for seed in range(20)]
    mean = np.mean([row["faithfulness"] for row in rows])
    assert sum(row["faithfulness_low"] < mean < row["faithfulness_high"] for row in rows) >= 12


@quietly
def test_heads_to_keep_are_the_others_resampled(llama, task):
    kept = [(0, 1), (1, 0), (1, 3), (2, 2)]
    hooks = plain.resampling(llama, task.corrupt, [head for head in np.ndindex(3, 4) if head not in kept])
    with torch.no_grad():
        logits = llama.run_with_hooks(task.clean, fwd_hooks=hooks), llama(task.clean), llama(task.corrupt)
    own, clean, corrupt = (plain.metric(one, task).mean() for one in logits)
    ours, theirs = (plain.at_positions(one, task).log_softmax(-1) for one in logits[:2])
    found = circuits.faithfulness(llama, task, kept)
    assert found.faithfulness == pytest.approx(float((own - corrupt) / (clean - corrupt)), rel=1e-3)
    assert found.kl == pytest.approx(float((theirs.exp() * (theirs - ours)).sum(-1).mean()), rel=1e-3)
    assert "all MLPs" in repr(found) and circuits.faithfulness(llama, task, [*kept, "MLP1"]).size < found.size


@quietly
@pytest.mark.parametrize("metric", ["logit_diff", "prob_diff", "logprob", "kl"])
def test_answers_that_are_sets_or_several_tokens(metric, worded):
    model, rows = (
        circuits.load(worded),
        [
            {
                "clean": "Mary gave A to",
                "corrupt": "John gave A to",
                "answer": ["Mary", "the Zoë"],
                "wrong_answer": "John said",
            },
            {"clean": "A B C A", "corrupt": "C B C A", "answer": "B C", "wrong_answer": ["A", "C"]},
        ],
    )
    task, kept = circuits.Task.from_prompts(model, rows), [(0, 0), (0, 2), (1, 1), (2, 3)]
    others = [head for head in np.ndindex(3, 4) if head not in kept]
    found, expected = (
        circuits.faithfulness(model, task, kept, metric=metric),
        circuits.ablate(model, task, others, metric=metric),
    )
    assert found.faithfulness == pytest.approx(1 - expected.recovered, abs=1e-3)

    def kl(row, typed=""):
        """Of the next token alone, once both prompts go on with this."""
        pair = {"clean": row["clean"] + typed, "corrupt": row["corrupt"] + typed, "answer": "A"}
        return circuits.ablate(model, circuits.Task.from_prompts(model, [pair]), others, metric="kl").effect

    along = (kl(rows[0]) + kl(rows[1]) + kl(rows[0], " the") / 2 + kl(rows[1], " B")) / 2
    assert found.kl == pytest.approx(along, rel=1e-3)
    assert circuits.ablate(model, task, others, metric="kl").effect == pytest.approx(along, rel=1e-3)


def test_it_warns_where_there_is_no_gap(task):
    same = circuits.Task(task.clean, task.clean, task.positions, task.answers)
    with pytest.warns(circuits.CircuitsWarning, match="hardly differ"):
        assert circuits.faithfulness(tiny("gpt2"), same, ["L0H0"]).to_dict()["faithfulness"] is None
