import json
import shlex

import pytest

import circuits
from circuits.handbuilt import Copy, Mlp, build, rules
from circuits.probe.discovery.exact_runs import ExactRuns
from circuits.studies import random_selftest

pytestmark = pytest.mark.usefixtures("loaded_once", "short_search")


def test_without_pairs_it_is_induction(cli, tmp_path):
    page, graph, table = (tmp_path / name for name in ("c.html", "graph.json", "edges.csv"))
    found = cli.json("discover", "toy", "-o", page, "--export", graph, "--csv", table, "--edges", 9)
    assert found == circuits.discover(circuits.load("toy"), edges=9).to_dict() and len(found["edges"]) == 4
    assert {"backups", "faithfulness", "kl", "curve"} <= set(found) and len(table.read_text().splitlines()) == 5
    assert "circuits discover toy --edges 9 --seed 0 -o circuit.html" in page.read_text()
    assert json.loads(graph.read_text())["edges"]["a0.h0->a1.h0<k>"]["in_graph"]
    printed = cli.text("discover", "toy")
    assert "4 of the 12 edges of toy keep 100%" in printed and "the answer 100% of the time" in printed


def test_a_file_of_pairs_on_a_model_that_does_not_do_it(cli, worded, tmp_path):
    pairs, page = tmp_path / "my pairs.csv", tmp_path / "c.html"
    pairs.write_text("clean;corrupt;next\nA B;A B;C\n")
    arguments = ["discover", str(worded), str(pairs), "--column", "answer=next"]
    assert "does not do this task" in cli.text(*arguments, "-o", page, "--export", tmp_path / "graph.json")
    shown = shlex.join(["discover", worded.name, pairs.name, *arguments[3:]])
    assert shown.replace("'", "&#39;") in page.read_text() and not (tmp_path / "graph.json").exists()
    assert "already reads" in cli.error(*arguments, "--export", pairs)


def test_after_ctrl_c_the_outputs_are_written_and_marked(cli, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ExactRuns, "effects", interrupt)
    code, out, _ = cli.run("discover", "toy", "--json", "-o", tmp_path / "c.html")
    assert (code, json.loads(out)["interrupted"], len(json.loads(out)["edges"])) == (130, True, 4)
    assert "interrupted" in (tmp_path / "c.html").read_text()


def test_the_verdicts_search_can_be_turned_off(cli, tmp_path):
    blocks = {"token": 32, "position": 32, "previous": 32, "staging": 32}
    layers = [[rules.previous_token(32, "staging"), Mlp(Copy("staging", "previous"))], [rules.induction()]]
    circuits.save(build(blocks, layers), tmp_path)
    assert "relays MLP0" in cli.text("confirm", tmp_path)
    found = cli.json("report", tmp_path, "--no-search", "-o", tmp_path / "r.html")
    assert (found["circuit"]["verdict"], found["circuit"]["relays"]) == ("unconfirmed", [])
    assert "--no-search" in found["command"]


def test_the_selftest_on_random_models(cli, short_selftest, monkeypatch):
    """`studies/test_random_models.py` grades the real ones."""
    found = cli.json("selftest", "--random", 2, "--seed", 5)
    assert [row["model"] for row in found["random"]] == ["random-5", "random-6"] and found["passed"]
    assert [row["wide"] for row in found["random"]] == [False, True]
    methods = ("verdict", "discover", "explain")
    assert found["marks"] == {method: {"right": 2, "missed": 0, "wrong": 0} for method in methods}
    assert len(found["mechanisms"]) == 2
    monkeypatch.setattr(random_selftest, "grade_methods", lambda *_: found["random"][0] | {"verdict": "wrong"})
    assert "random-5, verdict wrong" in cli.text("selftest", "--random", 1, "--seed", 5)
