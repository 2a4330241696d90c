"""What commands write, where they may, and what a failure leaves."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from families import tiny, word_tokenizer

import circuits
from circuits import CircuitsError, CircuitsWarning
from circuits.plots import image_export
from circuits.store import disk

pytestmark = pytest.mark.usefixtures("no_trials", "short_search")


@pytest.fixture
def run(toy, tmp_path):
    circuits.save(toy, tmp_path / "run")
    return tmp_path / "run"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.skipif(not shutil.which("chromium"), reason="Kaleido needs a browser")
@pytest.mark.parametrize(
    "name, start", [("a.pdf", b"%PDF"), ("a.SVG", b"<svg"), ("a.png", b"\x89PNG"), ("a", b"<!doc")]
)
def test_a_plot_is_what_its_suffix_says(cli, name, start, tmp_path):
    cli.text("cost", "gpt3", "--plot", tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_no_format_is_written_under_the_name_of_another(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(image_export, "find_spec", lambda name: None)
    assert "pip install 'kaleido" in cli.error("heads", "./no/model", "--plot", tmp_path / "h.pdf")
    for command, flag, name in (("heads", "--plot", "h.eps"), ("heads", "--csv", "h.xlsx"), ("report", "-o", "r.pdf")):
        assert "its name must end in" in cli.error(command, "./no/model", flag, tmp_path / name)
    cli.text("cost", "gpt3", "--csv", tmp_path / "c.tsv")
    assert list(contents(tmp_path)) == ["c.tsv"] and (tmp_path / "c.tsv").read_text().startswith("length\t")


def test_no_output_replaces_an_input(cli, run, worded, tmp_path):
    (tmp_path / "link").symlink_to(run / "weights.safetensors")
    (texts := tmp_path / "texts").mkdir()
    (texts / "a.csv").write_text("text\nA B")
    os.link(texts / "a.csv", tmp_path / "same.csv")
    before = contents(tmp_path)
    for target in (run / "weights.safetensors", tmp_path / "link", run / "../run/circuits.json"):
        assert "a model's own file" in cli.error("heads", run, "--csv", target)
    for source, target in ((texts, texts / "a.csv"), (texts / "a.csv", tmp_path / "same.csv")):
        assert "already reads" in cli.error("text", worded, source, "--csv", target)
    with pytest.raises(CircuitsError, match="a model's own file"):
        circuits.save_result(circuits.cost.estimate("gpt3"), run / "circuits.json")
    assert contents(tmp_path) == before


def test_replacing_a_file_keeps_its_mode(cli, run):
    for mode in (0o600, 0o664):
        for name in ("cost.csv", "weights.safetensors"):
            (run / name).touch()
            (run / name).chmod(mode)
        cli.text("cost", run, "--csv", run / "cost.csv")
        circuits.save(circuits.load(run), run, overwrite=True)
        assert {(run / name).stat().st_mode & 0o777 for name in ("cost.csv", "weights.safetensors")} == {mode}


def test_a_kill_at_any_step_of_an_overwrite_leaves_one_whole_run(tmp_path, monkeypatch):
    """A copy of the folder before each rename or removal is what a kill there would leave."""
    folder, left = tmp_path / "run", []
    circuits.train(folder, steps=3, layers=1)
    (folder / "notes.txt").write_text("mine")
    old = contents(folder)
    with monkeypatch.context() as patch:
        for own in (os.replace, os.rename, os.unlink, os.rmdir):

            def copying(*given, own=own, **options):
                if not left or contents(folder) != contents(left[-1]):
                    left.append(shutil.copytree(folder, tmp_path / str(len(left))))
                return own(*given, **options)

            patch.setattr(os, own.__name__, copying)
        circuits.train(folder, steps=2, layers=2, overwrite=True)
    new, outcomes = contents(folder), []
    for one in left:
        layers = circuits.load(one).cfg.n_layers
        outcomes.append(layers)
        assert {name: own for name, own in contents(one).items() if name[0] != "."} == (old, new)[layers - 1]
    assert outcomes == sorted(outcomes) and min(map(outcomes.count, (1, 2))) > 5
    assert "notes.txt" in new and not (folder / "checkpoints/step3").exists()


def test_a_full_disk_is_found_before_training_or_loses_only_checkpoints(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(tmp_path)
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
        patch.setattr(torch.optim.AdamW, "step", None)
        with pytest.raises(CircuitsError, match="has no room .* No space left"):
            circuits.train(tmp_path, steps=2)
    sync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: full() if list(tmp_path.glob("*/checkpoints/step2")) else sync(file))
    with pytest.warns(CircuitsWarning, match="from step2 on are lost"):
        circuits.train(tmp_path, steps=2)
    assert disk.read_json(tmp_path / "training.json")["checkpoints"] == ["step0", "step1"]
    assert not torch.equal(circuits.load(tmp_path).W_E, circuits.load(tmp_path, revision="step1").W_E)


def test_a_damaged_survey_entry_is_computed_again_and_a_newer_one_is_kept(run, tmp_path):
    first = circuits.run_survey([run], tmp_path).to_frame()
    (path,) = tmp_path.glob("results/*.json")
    entry = json.loads(path.read_text())
    for damaged in (path.read_text()[:99], "[]", json.dumps(entry | {"result": entry["result"] | {"accuracy": None}})):
        path.write_text(damaged)
        assert circuits.run_survey([run], tmp_path).to_frame().equals(first) and json.loads(path.read_text()) == entry
    path.write_text(json.dumps(entry | {"version": 2}))
    with pytest.raises(CircuitsError, match="upgrade"):
        circuits.run_survey([run], tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_folder_whose_name_is_not_utf8(cli, run, tmp_path):
    folder = run.rename(tmp_path / os.fsdecode(b"caf\xe9"))
    cli.json("report", folder, "-o", folder / "r.html", "--no-search")
    assert cli.json("survey", folder, "-o", folder / "s")["models"][0]["verdict"]
    assert "caf\\udce9" in (folder / "s/survey.csv").read_text() and (folder / "r.html").exists()


def test_our_own_outputs_in_a_folder_are_not_read_as_text(cli, worded, toy_circuit, tmp_path, loaded_once):
    (tmp_path / "a.txt").write_text(" A B A B")
    arguments = (
        "text",
        worded,
        tmp_path,
        "--heads",
        "L1H0",
        "--plot",
        tmp_path / "t.html",
        "--csv",
        tmp_path / "t.csv",
    )
    first = cli.json(*arguments)
    (tmp_path / "printed.json").write_text(json.dumps(first))
    toy_circuit.export(tmp_path / "graph.json")
    assert cli.json(*arguments) == first and first["provenance"]["documents"] == 1


def test_a_text_whose_name_is_not_utf8(cli, worded, tmp_path):
    (path := tmp_path / os.fsdecode(b"caf\xe9.txt")).write_text(" A B A B")
    cli.text("text", worded, path, "--heads", "L1H0", "--csv", tmp_path / "t.csv", "--plot", tmp_path / "t.html")
    assert "caf\\udce9.txt" in (tmp_path / "t.csv").read_text()


@pytest.mark.parametrize("more", [(), ("--json",)])
def test_a_closed_stdout_gives_no_traceback(more):
    command = [sys.executable, "-m", "circuits", "cost", "gpt3", *more]
    reader, writer = os.pipe()
    os.close(reader)
    for options in ({"stdout": writer}, {"preexec_fn": lambda: os.close(1)}):
        done = subprocess.run(command, stderr=subprocess.PIPE, **options)
        assert done.stderr == b"" and done.returncode in (0, 1)
    os.close(writer)


def test_absurd_sizes_are_refused_at_once(cli, run, worded, tmp_path):
    for width in ("1e400", "1" + "0" * 400):
        assert len(cli.error("cost", "--layers", 2, "--heads", 2, "--width", width, "--context", 8)) < 150
    sizes = dict(n_layers=10**6, n_heads=1, d_model=1, d_head=1, d_vocab=8, n_ctx=2)
    for layers, message in ((10**6, "1,000,000 layers"), (9000, "lacks blocks.8999")):
        changes = {"sizes": sizes | {"n_layers": layers}, "residual_blocks": []}
        disk.write_json(run / "circuits.json", disk.read_json(run / "circuits.json") | changes)
        assert message in cli.error("heads", run)
    config = shutil.copytree(worded, tmp_path / "deep") / "config.json"
    disk.write_json(config, disk.read_json(config) | {"n_layer": 10**6})
    assert "1,000,000 layers" in cli.error("heads", config.parent)


@pytest.mark.parametrize("corrupt", ["A C", "A B"])
def test_one_example_prints_no_interval_and_no_nan(cli, worded, worded_model, corrupt, tmp_path, loaded_once):
    (pairs := tmp_path / "one.csv").write_text(f"clean,corrupt,answer\nA B,{corrupt},to")
    for command, *more in (("ablate", "L0H0"), ("patch",), ("path", "--to", "L1H0"), ("discover",)):
        shown = cli.text(command, worded, pairs, *more)
        assert "nan" not in shown and "- to -" not in shown
    assert "nan" not in cli.text("compare", worded, worded, pairs)
    with pytest.warns(CircuitsWarning):
        task = circuits.Task.from_prompts(worded_model, [dict(clean="A B", corrupt="A B", answer="to")])
        results = (
            circuits.patch_heads(worded_model, task),
            circuits.faithfulness(worded_model, task, ["L0H0"]),
            circuits.score_heads(worded_model, text="A B C B"),
        )
    assert not any("nan" in repr(one) + str(one.plot().data[0].hovertext) for one in results)


def test_the_advice_for_a_model_that_save_cannot_save_works(worded, task, tmp_path):
    with pytest.raises(CircuitsError, match="use circuits.save_result"):
        circuits.save(circuits.score_heads(circuits.load("toy")), tmp_path)
    with pytest.raises(CircuitsError, match="this model's own save_pretrained"):
        circuits.save(own := tiny("llama"), tmp_path)
    with pytest.raises(CircuitsError, match="load the model with transformers.* save_pretrained"):
        circuits.save(circuits.load(worded), tmp_path)
    for model in (own, transformers.AutoModelForCausalLM.from_pretrained(worded)):
        circuits.score_heads(model)
        for part in (model, word_tokenizer()):
            part.save_pretrained(folder := tmp_path / type(model).__name__)
        torch.testing.assert_close(circuits.load(folder)(task.clean), model(task.clean).logits, atol=1e-4, rtol=0)
