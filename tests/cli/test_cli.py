import gc
import json
import os
import socket
import subprocess
import sys

import pandas as pd
import pytest

import circuits

pytestmark = pytest.mark.usefixtures("short_search")


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize("arguments", [["--help"], ["patch", "--help"], ["cost", "gpt3"]])
def test_help_and_cost_do_not_import_torch(arguments):
    done = python(f"import sys, circuits.cli; print(circuits.cli.main({arguments}), 'torch' in sys.modules)")
    assert done.stdout.splitlines()[-1] == "0 False"


def test_no_network_is_one_line(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = dict(
            HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}", HF_HUB_CACHE=str(tmp_path), NO_PROXY="127.0.0.1"
        )
        done = python("import sys, circuits.cli; sys.exit(circuits.cli.main(['cost', 'gpt2']))", **hub)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and "cannot be reached" in done.stderr


def test_every_public_name_exists():
    assert all(getattr(circuits, name) for name in circuits.__all__) and not hasattr(circuits, "nothing")


def test_toy(cli):
    found = cli.json("toy", "--no-bos", "--length", 10, "--vocab-size", 20)
    assert found["accuracy"] == 1 and found["accuracy_by_position"] == [0] * 10 + [1] * 9
    assert "25 to 47 the repeat" in cli.text("toy")


def test_heads(cli, tmp_path):
    rows = cli.json("heads", "toy", "--csv", tmp_path / "heads.csv")["heads"]
    scores = ("previous_token", "duplicate_token", "induction", "sink")
    assert {"head", "label", "copying", *(s + end for s in scores for end in ("", "_low", "_high", "_null"))} <= set(
        rows[0]
    )
    assert list(pd.read_csv(tmp_path / "heads.csv").induction) == pytest.approx([row["induction"] for row in rows])
    assert "L1H0 induction 1.00" in cli.text("heads", "toy")


def test_confirm(cli, toy):
    assert cli.json("confirm", "toy", "--seed", 2) == circuits.confirm(toy, seed=2).to_dict()
    assert "route key" in cli.text("confirm", "toy")


def test_a_folder_goes_through_everything_without_noise(cli, worded, tmp_path):
    (tmp_path / "text").write_text("A B C" + " Mary John" * 20)
    (tmp_path / "pairs").write_text("clean,corrupt,answer\nA B,A C,Mary\n")
    assert cli.run("confirm", worded, "--sequences", 4)[::2] == (0, "")
    assert "Head scores" in cli.text("heads", worded, "--text", tmp_path / "text")
    assert "answer Mary" in cli.text("patch", worded, tmp_path / "pairs", "--top", 3)
    assert {"head", "effect"} <= set(cli.json("patch", worded, tmp_path / "pairs")["effects"][0])
    assert "L0P2" in cli.text("patch", worded, tmp_path / "pairs", "--site", "resid")
    assert {"length", "accuracy", "heads"} <= set(cli.json("reach", worded, "--lengths", "16,32")["lengths"][1])
    assert "distance" in cli.text("reach", worded)
    found = cli.json(
        "report", worded, "-o", tmp_path / "r.html", "--text", tmp_path / "text", "--early", 5, "--late", 20
    )
    assert (len(found["heads"]), found["circuit"]["verdict"], found["in_context"]["provenance"]["passages"]) == (
        12,
        "absent",
        2,
    )
    assert "The in-context score" in (tmp_path / "r.html").read_text()


def test_the_other_tables(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "never passed 50%" in cli.text("train", "-o", "[b]run", "--steps", 2)
    assert "[b]run@step1 absent" in cli.text("survey", "[b]run@step1", "toy")
    assert "53,247 tokens" in cli.text("cost", "llama3-8b", "--plot", tmp_path / "cost.html")


def test_a_warning_is_one_line_on_stderr(cli, worded, tmp_path):
    (tmp_path / "pairs").write_text("clean,corrupt,answer\nA B,A B,Mary\n")
    code, _, err = cli.run("patch", worded, tmp_path / "pairs", "--json")
    assert code == 0 and err.startswith("warning: clean and corrupt hardly differ") and err.count("\n") == 1


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["confirm", "./not/a/folder"], "neither a folder nor a model"),
        (["confirm"], "Missing argument"),
        (["confirm", "toy", "--seed", "-1"], "--seed"),
        (["confirm", "toy", "--dtype", "int4"], "dtype must be"),
        (["confirm", "toy", "--device", "cuda:99"], "not available"),
        (["confirm", "toy", "--device", "abacus"], "device must be"),
        (["heads", "toy", "--text", "missing.txt"], "cannot read missing.txt"),
        (["heads", "toy", "--text", __file__], "no tokenizer"),
        (["heads", "toy", "--text", __file__, "--csv", __file__], "already reads or writes"),
        (["toy", "--length", "64"], "do not fit a vocabulary"),
        (["toy", "--vocab-size", "10000000"], "the limit is"),
        (["toy", "--sharpness", "nan"], "sharpness must be"),
        (["reach", "toy", "--lengths", "1k"], "past the context"),
        (["reach", "toy", "--lengths", "1,024"], "commas separate"),
        (["cost", "gpt3", "--lengths", "16,384"], "commas separate"),
        (["survey", "toy", "--device", "abacus"], "device must be"),
        (["confirm", "x" * 300], "too long"),
        (["cost", "gpt3", "--context", "lots"], "such as 8192"),
        (["cost", "--width", "64"], "--layers"),
        (["train", "-o", __file__], "cannot make the folder"),
        (["frobnicate"], "No such command"),
    ],
)
def test_bad_input_is_one_line(cli, arguments, message):
    assert message in cli.error(*arguments)


def test_a_bad_output_is_refused_before_the_model_loads(cli, tmp_path):
    assert "there is no folder" in cli.error("report", "./not/a/model", "-o", tmp_path / "no" / "r.html")
    assert "it is a folder" in cli.error("report", "./not/a/model", "-o", tmp_path)


def test_a_failed_run_leaves_the_old_file_whole(cli, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "r.html").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    code, out, err = cli.run("report", "toy", "-o", tmp_path / "r.html", "--overwrite", "--json")
    assert (code, json.loads(out)["circuit"]["verdict"]) == (2, "confirmed") and "No space left" in err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_program_that_calls_the_command_line_still_collects_its_garbage(cli):
    thresholds, n_frozen = gc.get_threshold(), gc.get_freeze_count()
    cli.text("--help")
    assert gc.get_threshold() == thresholds and thresholds[0] < 200_000 and gc.get_freeze_count() <= n_frozen
