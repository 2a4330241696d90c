"""No output costs the user a file of their own, and no figure costs them a result."""

import json
import subprocess
import sys

import pandas as pd
import pytest
from families import byte_tokenizer, tiny

import circuits
from circuits import CircuitsError

pytestmark = [
    pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning"),
    pytest.mark.usefixtures("loaded_once", "no_trials", "short_search"),
]
PAIRS = "clean,corrupt,answer\nA B,A C,Mary\nB B,B C,John\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pairs.csv").write_text(PAIRS)
    (tmp_path / "book.txt").write_text(" A B A B")


@pytest.mark.parametrize(
    "name, content, arguments",
    [
        ("data/survey.csv", "name,age\nA,1\n", ["survey", "toy", "-o", "data"]),
        ("data/survey.html", "<!doctype html><title>Mine</title>", ["survey", "toy", "-o", "data"]),
        ("data/training.json", '{"lr": 0.1}', ["train", "-o", "data", "--steps", 1]),
        ("data/training.html", "<p>Mine", ["train", "-o", "data", "--steps", 1]),
        ("mytask.csv", PAIRS, ["heads", "toy", "--csv", "mytask.csv"]),
        ("noted.csv", "sender,receiver,into,score,my note\n", ["discover", "toy", "--csv", "noted.csv"]),
        ("analysis.py", "print(1)", ["report", "toy", "-o", "analysis.py"]),
        ("other.txt", "Words", ["cost", "gpt3", "--csv", "other.txt"]),
        ("theirs.json", '{"cfg": {}, "nodes": {}, "edges": {}}', ["discover", "toy", "--export", "theirs.json"]),
    ],
)
def test_a_file_of_the_users_is_replaced_only_when_asked(cli, name, content, arguments, tmp_path, runs):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text(content)
    assert "--overwrite" in cli.error(*arguments) and path.read_text() == content and not runs
    cli.text(*arguments, "--overwrite")
    assert path.read_text() != content


@pytest.mark.parametrize(
    "command",
    [
        "heads toy",
        "patch MODEL pairs.csv --top 2",
        "patch MODEL pairs.csv --site mlp",
        "ablate MODEL pairs.csv L0H0",
        "path MODEL pairs.csv --to logits",
        "discover MODEL pairs.csv",
        "compare MODEL MODEL pairs.csv",
        "text MODEL book.txt --heads L1H0",
        "profile toy --heads L1H0 --sequences 4",
        "profile MODEL --sequences 4",
        "reach toy",
        "cost gpt3",
    ],
)
def test_every_command_replaces_its_own_table(cli, command, worded):
    table = "t.tsv" if "toy" in command else "t.csv"
    arguments = [worded if word == "MODEL" else word for word in command.split()]
    cli.text(*arguments, "--csv", table)
    cli.text("cost", "gpt3", "--csv", table)


@pytest.mark.parametrize(
    "command",
    [
        "report toy -o a.html --no-search",
        "discover toy -o a.html --export a.json --plot b.html",
        "audit toy --seeds 0 -o a.html --csv a.csv",
        "survey toy -o data",
    ],
)
def test_a_command_can_be_run_twice(cli, command):
    assert cli.text(*command.split()) == cli.text(*command.split())


def test_the_library_keeps_the_same_rule(toy, toy_circuit, tmp_path):
    report = circuits.report(toy, search=False)
    for name, save in (
        ("a.json", lambda path, **options: circuits.save_result(report, path, **options)),
        ("a.html", report.save),
        ("b.json", toy_circuit.export),
    ):
        (path := tmp_path / name).write_text('[{"clean": "A"}]')
        with pytest.raises(CircuitsError, match="overwrite=True"):
            save(path)
        save(path, overwrite=True)
        save(path)
        path.chmod(0o444)
        with pytest.raises(CircuitsError, match="read-only"):
            save(path, overwrite=True)


def test_a_model_saved_over_a_run_leaves_nothing_of_that_run_and_all_of_the_users(cli, toy, tmp_path):
    cli.text("train", "-o", "run", "--steps", 2)
    (tmp_path / "run/checkpoints/step1/notes.txt").write_text("mine")
    (tmp_path / "run/weights.safetensors").chmod(0o444)
    with pytest.raises(CircuitsError, match="read-only"):
        circuits.save(toy, "run", overwrite=True)
    (tmp_path / "run/weights.safetensors").chmod(0o644)
    circuits.save(toy, "run", overwrite=True)
    left = sorted(path.name for path in (tmp_path / "run").rglob("*"))
    assert left == ["checkpoints", "circuits.json", "notes.txt", "step1", "weights.safetensors"]


def test_a_model_saved_without_overwrite_removes_nothing(toy, tmp_path):
    history = tmp_path / "training.json"
    history.write_text('{"format": "induction-circuits/training"}')
    circuits.save(toy, tmp_path)
    assert history.exists()


@pytest.mark.parametrize("error", [CircuitsError("no browser"), OSError(28, "No space left on device")])
def test_a_figure_that_fails_costs_no_result(cli, error, tmp_path, monkeypatch):
    def failing(*_, **__):
        raise error

    monkeypatch.setattr("circuits.reporting.circuit_page.render", failing)
    outputs = ("-o", "a.html", "--plot", "b.html", "--csv", "c.csv", "--export", "d.json")
    code, out, err = cli.run("discover", "toy", "--json", *outputs)
    assert (code, len(json.loads(out)["edges"]), len(pd.read_csv("c.csv"))) == (2, 4, 4)
    assert (tmp_path / "d.json").exists() and err.splitlines()[-1].startswith("error:")


def test_an_old_kaleido_is_refused_before_the_model_loads(cli, monkeypatch):
    monkeypatch.setattr("choreographer.browsers.Chromium", object)
    assert "Kaleido 1.3 or later" in cli.error("heads", "./no/model", "--plot", "a.pdf")


def test_a_draft_left_by_a_kill_goes_with_the_next_run_and_a_live_one_stays(cli, tmp_path):
    program = "import os; from circuits.store import disk; os.fsync = {}; disk.write('a.csv', 'x')"
    subprocess.run([sys.executable, "-c", program.format("lambda _: os._exit(1)")], check=False)
    (killed,) = tmp_path.glob(".*.part")
    waiting = program.format("lambda _: (print(flush=True), input())")
    with subprocess.Popen([sys.executable, "-c", waiting], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        (tmp_path / ".mine.part").touch()
        cli.text("cost", "gpt3", "--csv", "b.csv")
        writer.communicate(b"\n")
    assert not killed.exists() and (tmp_path / "a.csv").read_text() == "x" and (tmp_path / ".mine.part").exists()


def test_a_carriage_return_in_a_token_keeps_its_row(cli, tmp_path):
    tiny("gpt2", vocab_size=300).save_pretrained("model")
    byte_tokenizer().save_pretrained("model")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": "a\r\nb\rc\r\n"}))
    cli.text("text", "model", "rows.jsonl", "--heads", "L1H0", "--csv", "t.csv")
    assert list(pd.read_csv("t.csv")["token"]) == ["a", "'\r", "\n", "b", "'\r", "c", "'\r", "\n"]
