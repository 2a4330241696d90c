"""`explain` on models whose mechanism is known, and on what a user may give it."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from families import tokenizer_of

import circuits
from circuits import CircuitsError, CircuitsWarning, Task
from circuits.handbuilt import planted, planted_ioi, random_planted
from circuits.probe.explanation import settings
from circuits.probe.explanation.read_positions import at_one_position
from circuits.studies.explanation_selftest import grade_explanation, induction_mechanism

pytestmark = pytest.mark.usefixtures("few_examples")
TOY_CIRCUIT = ["L0H0", "L1H0"]


@pytest.fixture(scope="module")
def ioi():
    return planted_ioi(seed=1, disguise=1)


@pytest.fixture(scope="module")
def ioi_task(ioi):
    return Task.from_prompts(ioi.model, ioi.pairs)


@pytest.fixture(scope="module")
def explained(ioi, ioi_task):
    """The circuit is the whole model, so it holds the decoys."""
    return circuits.explain(ioi.model, ioi_task, [f"L{layer}H{head}" for layer in range(3) for head in range(2)])


def jobs(explanation):
    return [(group["nodes"], group["reads"], group["writes"], group["sign"]) for group in explanation.groups]


def test_the_three_steps_of_ioi_are_found_and_no_decoy(ioi, explained):
    assert jobs(explained) == [(role["nodes"], role["reads"], role["writes"], 1) for role in ioi.mechanism.values()]
    links = {(link["sender"], link["receiver"], link["into"]) for link in explained.links if link["effect"] > 0.5}
    assert {("embed", "G1", "k"), ("G1", "G2", "k"), ("G2", "G3", "q"), ("G3", "logits", "in")} <= links
    assert explained.groups[2]["summary"] == "At END, attends to IO (1.00) and raises that token."
    assert "an earlier copy of the token" in explained.groups[0]["summary"]
    assert abs(explained.remainder) < 0.02 and "3 weak nodes are in no group" in repr(explained)


def test_a_node_says_what_it_attends_to_raises_and_reads(ioi, explained):
    inhibition, mover = (next(row for row in explained.nodes if row["group"] == name) for name in ("G2", "G3"))
    assert (mover["promotes"], mover["top_tokens"][0]) == ("IO", explained.example["answer"][0])
    assert inhibition["promotes"] is None and inhibition["attention"]["S2"] > 0.99
    assert explained.example["spans"][np.argmax(mover["attention_in_example"])] == "IO"
    assert [(row["sender"], row["span"]) for row in mover["feeders"] if row["into"] == "q"] == [
        (inhibition["node"], "END")
    ]


def test_it_names_what_the_corruption_leaves_unchanged(explained):
    assert set(explained.unchanged) == set(explained.spans) - {"IO", "S1", "S2"}
    assert "cannot see what the corrupt prompts leave unchanged" in repr(explained)


def test_a_plain_file_gives_the_same_groups(ioi, explained):
    pairs = [{name: cell for name, cell in pair.items() if name != "word_idxs"} for pair in ioi.pairs]
    ours = {"IO": "answer", "S1": "wrong_answer", "S2": "wrong_answer2", "END": "END"}
    expected = [(nodes, ours[reads], ours[writes], sign) for nodes, reads, writes, sign in jobs(explained)]
    assert jobs(circuits.explain(ioi.model, Task.from_prompts(ioi.model, pairs))) == expected


def test_a_head_that_only_its_queries_drive_reads_what_it_attends_to(ioi):
    """With the second name alone replaced, the mover's keys and values at IO are the same in both prompts."""
    pairs = []
    for pair in ioi.pairs:
        swapped = list(pair["clean"])
        swapped[pair["word_idxs"]["S2"]] = pair["answer"]
        pairs.append(pair | {"corrupt": swapped})
    explanation = circuits.explain(ioi.model, Task.from_prompts(ioi.model, pairs))
    assert grade_explanation(explanation, ioi.mechanism) == "right" and "IO" in explanation.unchanged


@pytest.mark.parametrize("name", ["zoo", "silent", "unread", "backup", "query_route"])
def test_induction_among_decoys(name):
    plant = planted(name, disguise=0)
    explanation = circuits.explain(plant.model, circuit=list(plant.labels))
    assert grade_explanation(explanation, induction_mechanism(plant.circuit)) == "right"


def test_a_suppressor_is_a_negative_group_although_the_metric_is_saturated():
    explanation = circuits.explain(planted("negative").model, circuit=["L0H0", "L1H0", "L1H1"])
    assert jobs(explanation)[1:] == [(["L1H0"], "answer", "END", 1), (["L1H1"], "answer", "END", -1)]
    assert explanation.groups[2]["summary"] == "At END, attends to answer (1.00) and lowers that token."


def test_heads_that_mainly_feed_the_others_are_split_off():
    plant = random_planted(1)  # Two relay heads in series both read and write at END.
    nodes = [node for role in ("duplicate_token_heads", "induction_heads", "relays") for node in plant.circuit[role]]
    groups = jobs(circuits.explain(plant.model, circuit=nodes))
    assert groups[-2:] == [([relay], "END", "END", 1) for relay in plant.circuit["relays"]]


def test_exact_runs_find_nodes_that_are_saturated_on_the_whole_way(toy, ioi):
    """A row's partner repeats a token in the same places, so attention is the same in both prompts."""
    rows = [{"A": 2 * row + 1, "B": 2 * row + 2} for row in range(16)]
    explanation = circuits.explain(toy, Task.from_template(toy, rows, "0 {A} {B} 63 {A}", "{B}"), TOY_CIRCUIT)
    assert jobs(explanation) == [(["L0H0"], "A", "B", 1), (["L1H0"], "B", "END", 1)]
    assert explanation.faithfulness > 0.99 and "feeds the keys of G2" in explanation.groups[0]["summary"]

    names = np.random.default_rng(0).permuted(np.tile(np.arange(8, 32), (24, 1)), axis=1)
    rows = [{"IO": first, "S1": second, "S2": second} for first, second, *_ in names]
    task = Task.from_template(ioi.model, rows, "0 1 {IO} 2 {S1} 3 4 {S2} 5 6", "{IO}", wrong_answer="{S1}")
    explanation = circuits.explain(ioi.model, task, [role["nodes"][0] for role in ioi.mechanism.values()])
    assert grade_explanation(explanation, ioi.mechanism) == "right" and explanation.faithfulness > 0.95


@pytest.fixture(scope="module")
def worded_toy():
    model = circuits.load("toy")
    vars(model)["_tokenizer"] = tokenizer_of(["<s>", "<unk>", *(f" w{index}" for index in range(2, 64))])
    return model


def second_token_task(model, answer, wrong_answer):
    """The corruption changes the token after B. `answer` and `wrong_answer` make a row's cells from its tokens."""
    rows = [{name: f"w{4 * row + 2 + index}" for index, name in enumerate("ABCD")} for row in range(12)]
    rows = [row | {"right": answer(**row), "wrong": wrong_answer and wrong_answer(**row)} for row in rows]
    prompts = " {A} {B} {C} w63 {A}", " {right}", " {A} {B} {D} w63 {A}"
    return Task.from_template(model, rows, *prompts, " {wrong}" if wrong_answer else None)


def test_a_pair_that_no_token_decides_is_left_out(worded_toy):
    def starts_with_the_answer(A, B, C, D):
        return f"{B} {C} {D}" if A in ("w2", "w6") else f"{B} {D}"

    task = second_token_task(worded_toy, "{B} {C}".format, starts_with_the_answer)
    explanation = circuits.explain(worded_toy, task, TOY_CIRCUIT)
    assert "in 2 pairs, which were left out" in explanation.notes[-1] and explanation.clean > 19
    with pytest.raises(CircuitsError, match="no token tells"):
        circuits.explain(worded_toy, second_token_task(worded_toy, "{B}".format, "{B} {C}".format), TOY_CIRCUIT)


@pytest.mark.parametrize(
    "answer, wrong_answer",
    [
        ("{B} {C}".format, "{B} {D}".format),
        ("{B} {C} w62".format, None),
        (lambda A, B, C, D: [f"{B} {C}", "w60"], lambda A, B, C, D: [f"{B} {D}", "w61"]),
    ],
)
def test_a_long_answer_is_explained_at_the_token_that_decides_it(worded_toy, answer, wrong_answer):
    explanation = circuits.explain(worded_toy, second_token_task(worded_toy, answer, wrong_answer), TOY_CIRCUIT)
    assert explanation.groups[-1]["summary"] == "At END, attends to C (1.00) and raises that token."
    assert explanation.example["clean"][-1] == explanation.example["clean"][2]
    assert next(row["direct_effect"] for row in explanation.nodes if row["node"] == "L1H0") > 10
    assert any("answer of several tokens" in note for note in explanation.notes)


def test_a_long_span_dilutes_neither_attention_nor_what_is_raised(toy, ioi):
    pairs = [{name: pair[name] for name in ("clean", "corrupt", "answer")} for pair in ioi.pairs]
    duplicate = circuits.explain(ioi.model, Task.from_prompts(ioi.model, pairs)).groups[0]
    assert (duplicate["reads"], duplicate["writes"]) == ("changed", "changed") and duplicate["attention"] > 0.95

    rows = [{"A": row + 1, "B": row + 20, "rest": f"{row + 20} 60 61 62"} for row in range(16)]
    task = Task.from_template(toy, rows, "0 {A} {rest} {A}", "{B}")
    assert circuits.explain(toy, task, TOY_CIRCUIT).nodes[-1]["promotes"] == "rest"


def test_a_span_that_few_examples_have_is_not_what_is_raised(toy):
    clean = torch.tensor([[0, row + 1, row + 20, row + 1, row + 20, 63, row + 1] for row in range(16)])
    clean[2:, 3:5] = torch.tensor([61, 62])
    explanation = circuits.explain(toy, Task(clean, clean.roll(1, 0), [-1], clean[:, 2:3]), TOY_CIRCUIT)
    assert "answer2" in explanation.spans and explanation.nodes[-1]["promotes"] == "answer"


def test_groups_are_compared_by_their_jobs(ioi, ioi_task, explained):
    with pytest.warns(CircuitsWarning):
        mover_alone = circuits.explain(ioi.model, ioi_task, ioi.mechanism["mover"]["nodes"])
    changes = {(row["name"], row["measure"]): row for row in circuits.compare(explained, mover_alone).changes}
    assert changes["heads from S1 to S2", "count"]["change"] == -1
    assert changes["heads from IO to END", "effect"]["a"] == explained.groups[2]["effect"]
    assert changes["the placed circuit", "faithfulness"]["b"] == mover_alone.faithfulness


def test_it_warns_if_the_model_prefers_the_wrong_answer(ioi, ioi_task):
    swapped = Task(ioi_task.clean, ioi_task.corrupt, ioi_task.positions, ioi_task.wrong_answers, ioi_task.answers)
    with pytest.warns(CircuitsWarning, match="does not clearly do this task"):
        explanation = circuits.explain(ioi.model, swapped, [role["nodes"][0] for role in ioi.mechanism.values()])
    assert "the answer 0% of the time" in repr(explanation)


def test_a_node_without_flow_has_no_spans():
    edges = [("embed", "L0H0", "v"), ("L0H0", "L1H0", "k"), ("embed", "L1H0", "v"), ("L1H0", "logits", "in")]
    dangling = circuits.explain(planted("unread").model, circuit=[*edges, ("embed", "L0H1", "v")]).nodes[-1]
    assert (dangling["node"], dangling["group"], dangling["reads"], dangling["writes"]) == ("L0H1", None, None, None)


def test_each_grade_can_be_given(ioi, explained):
    first, *others = explained.groups
    decoy = next(row["node"] for row in explained.nodes if row["group"] is None)
    for change in ({"nodes": [*first["nodes"], decoy]}, {"reads": "IO"}, {"sign": -1}, {"nodes": others[0]["nodes"]}):
        assert grade_explanation(replace(explained, groups=(first | change, *others)), ioi.mechanism) == "wrong"
    nodes = (explained.nodes[0] | {"group": None}, *explained.nodes[1:])
    assert grade_explanation(replace(explained, groups=tuple(others), nodes=nodes), ioi.mechanism) == "missed"


def test_the_held_out_examples_choose_nothing(ioi, ioi_task, explained):
    held_out = torch.tensor([row in explained.provenance["held_out_rows"] for row in ioi_task.rows])[:, None]
    other_answers = ioi_task.copy_with(wrong_answers=ioi_task.wrong_answers.where(~held_out, ioi_task.corrupt[:, 7:8]))
    again = circuits.explain(ioi.model, other_answers, explained.edges)
    assert (again.edges, jobs(again)) == (explained.edges, jobs(explained))
    assert again.groups[2]["effect_low"] != explained.groups[2]["effect_low"]


def test_memory_changes_no_number(toy):
    task = circuits.induction_task(toy, n_sequences=12)
    roomy, tight = (circuits.explain(toy, task, TOY_CIRCUIT, memory_mb=budget) for budget in (None, 30))
    assert jobs(roomy) == jobs(tight)
    assert [link["effect"] for link in tight.links] == pytest.approx([link["effect"] for link in roomy.links], abs=1e-4)


def test_the_seed_draws_one_position_of_each_row(toy):
    task = circuits.induction_task(toy, n_sequences=16)
    first, again, other = (at_one_position(task, np.random.default_rng(seed)) for seed in (0, 0, 1))
    assert torch.equal(first.positions, again.positions) and not torch.equal(first.positions, other.positions)
    assert torch.equal(first.answers[:, 0], task.answers[task.positions == first.positions])
    several = at_one_position(task, np.random.default_rng(0), draws=3)
    assert several.rows[:4] == (0, 0, 0, 1) and len(set(several.positions[:3, 0].tolist())) == 3


@pytest.mark.parametrize(
    "metric", ["kl", "accuracy", lambda logits, task: logits.gather(2, task.answers[..., None]).sum((1, 2))]
)
def test_other_metrics(toy, metric):
    assert jobs(circuits.explain(toy, circuit=TOY_CIRCUIT, metric=metric)) == [
        (["L0H0"], "changed", "answer", 1),
        (["L1H0"], "answer", "END", 1),
    ]


def test_spans_of_several_tokens_and_sets_of_answers(toy):
    rows = [{"A": " ".join(map(str, range(3 * i + 1, 3 * i + 2 + i % 2))), "B": 3 * i + 3} for i in range(16)]
    rows = [row | {"answers": [row["B"], 60]} for row in rows]
    task = Task.from_template(toy, rows, "0 {A} {B} 63 {A}", "{answers}")
    explanation = circuits.explain(toy, task, TOY_CIRCUIT)
    assert jobs(explanation) == [(["L0H0"], "A", "B", 1), (["L1H0"], "B", "END", 1)]
    assert explanation.faithfulness > 0.99


def test_it_warns_of_a_circuit_that_is_not_the_mechanism(toy):
    with pytest.warns(CircuitsWarning, match="keeps less than half"):
        explanation = circuits.explain(toy, circuit=["L1H0"])
    assert "keeps less than half" in explanation.notes[0]


def test_it_warns_if_the_simplification_loses_much(toy, monkeypatch):
    monkeypatch.setattr(settings, "MOST_GROUPS", 1)
    monkeypatch.setattr(settings, "SPANS_PER_EDGE", (0.1,))
    with pytest.warns(CircuitsWarning) as caught:
        explanation = circuits.explain(toy, circuit=TOY_CIRCUIT)
    assert explanation.remainder > 0.5 and explanation.faithfulness < 0.5
    assert [str(warning.message)[:16] for warning in caught] == ["The placed edges", "The nodes in no "]


@pytest.mark.parametrize(
    "name, circuit, reason",
    [("shortcut", None, "it does not do this task"), ("toy", [], "the circuit has no edges")],
)
def test_nothing_to_explain_is_a_result(name, circuit, reason):
    model = planted(name).model
    task = Task([[0, 5, 7, 5]] * 2, [[0, 6, 8, 5]] * 2, [-1], [[7]] * 2)
    with pytest.warns(CircuitsWarning, match=reason):
        explanation = circuits.explain(model, task, circuit)
    assert explanation.to_dict()["faithfulness"] is None and explanation.to_frame().empty
    assert "no circuit" in explanation.plot().layout.annotations[0].text


@pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
def test_a_circuit_without_heads_has_no_groups(toy):
    task = Task([[0, 5]] * 2, [[0, 6]] * 2, [-1], [[5]] * 2, [[6]] * 2)
    explanation = circuits.explain(toy, task, [("embed", "logits", "in")])
    assert (explanation.groups, explanation.edges[0]["spans"], explanation.remainder) == ((), ["END"], 0)
    assert "0 groups" in repr(explanation) and explanation.plot("graph").data


def test_a_circuit_of_another_model_is_refused(toy_circuit, ioi, ioi_task):
    with pytest.raises(CircuitsError, match="of another model"):
        circuits.explain(ioi.model, ioi_task, toy_circuit)


def test_the_command(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("a;b\n" + "".join(f"{2 * i + 1};{2 * i + 2}\n" for i in range(12)))
    (tmp_path / "circuit.json").write_text(json.dumps(cli.json("discover", "toy")))
    arguments = ["explain", "toy", tmp_path / "rows.csv", "--clean", "0 {a} {b} 40 {a}", "--answer", "{b}"]
    arguments += [
        "--circuit",
        tmp_path / "circuit.json",
        "-o",
        tmp_path / "page.html",
        "--csv",
        tmp_path / "groups.csv",
    ]
    found = cli.json(*arguments)
    assert [(group["reads"], group["writes"]) for group in found["groups"]] == [("a", "b"), ("b", "END")]
    assert {"summary", "spans", "faithfulness", "kl", "remainder", "links", "nodes"} <= found.keys()
    assert "G2: L1H0 At END, attends to b (1.00) and raises that token" in cli.text(
        *arguments
    )  # It replaces its files.
    page = (tmp_path / "page.html").read_text()
    assert "--circuit circuit.json --clean &#39;0 {a} {b} 40 {a}&#39;" in page and str(tmp_path) not in page

    (tmp_path / "saved.json").write_text(json.dumps(found))
    cli.text("report", tmp_path / "saved.json", "-o", tmp_path / "again.html")
    assert "and raises that token" in (tmp_path / "again.html").read_text()
    assert "does not exist" in cli.error("explain", "toy", "--circuit", tmp_path / "missing.json")
