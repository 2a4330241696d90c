"""A lack of memory gets a smaller batch, then a true message, and costs nothing that was finished."""

import pytest
import torch
from analyses import ANALYSES, TEXT
from families import reading, tiny
from numpy.testing import assert_allclose

import circuits
from circuits import CircuitsError, CircuitsWarning, memory
from circuits.probe.discovery import discover, faithfulness, search
from circuits.probe.induction import role_tracing, running_text
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.loading import build_bridge

pytestmark = [pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning"), pytest.mark.usefixtures("short_search")]
ERRORS = [torch.OutOfMemoryError("CUDA out of memory"), MemoryError(), RuntimeError("can't allocate memory: 9 bytes")]


def limit_tokens(monkeypatch, most, error=ERRORS[0]):
    """Runs of more tokens, unless they are one sequence, run out of memory. Gives the shapes of those that did."""
    failed, run = [], Adapter.run

    def limited(self, tokens, *arguments, **options):
        if tokens.numel() > most and (len(tokens) > 1 or not most):
            failed.append(tuple(tokens.shape))
            raise error
        return run(self, tokens, *arguments, **options)

    monkeypatch.setattr(Adapter, "run", limited)
    return failed


def refuse(*_, **__):
    memory.require_room(10**18, "this step")


@pytest.mark.parametrize("name", ["patch_heads", "top", "logit_attribution", "score_heads", "confirm", "study_text"])
def test_smaller_batches_give_the_same_numbers(name, usual_result, worded, task, monkeypatch, trials_once):
    model = circuits.load(worded)
    expected = usual_result(name).to_frame().select_dtypes("number")
    failed = limit_tokens(monkeypatch, 32)
    assert_allclose(ANALYSES[name](model, task).to_frame().select_dtypes("number"), expected, atol=1e-4)
    assert failed or name == "logit_attribution"


def test_a_circuit_is_judged_in_smaller_batches(llama, task, monkeypatch):
    expected = circuits.faithfulness(llama, task, ["L1H1"]).kl
    failed = limit_tokens(monkeypatch, 32)
    assert circuits.faithfulness(llama, task, ["L1H1"]).kl == pytest.approx(expected, abs=1e-4)
    assert failed


@pytest.fixture(scope="module")
def never_run(worded):
    return circuits.load(worded)


@pytest.mark.parametrize("name", ANALYSES)
def test_when_nothing_fits_the_message_blames_memory(name, never_run, task, monkeypatch):
    for error in ERRORS:
        limit_tokens(monkeypatch, 0, error)
        with pytest.raises(CircuitsError, match="^memory ran out"):
            ANALYSES[name](never_run, task)


def test_a_lack_of_memory_in_loading_is_no_fault_of_the_model(worded, monkeypatch):
    def failing(*_):
        raise ERRORS[2]

    monkeypatch.setattr(build_bridge, "_sample_logits", failing)
    with pytest.raises(CircuitsError, match="^memory ran out while .* was loaded"):
        circuits.load(worded)


def test_a_refused_search_costs_no_check(toy, tmp_path, monkeypatch):
    expected, model = circuits.confirm(toy, search=False), reading(circuits.handbuilt.induction_model(50, 64))
    with monkeypatch.context() as patch:
        patch.setattr(role_tracing, "find_roles", refuse)
        with pytest.warns(CircuitsWarning, match="search .* is missing for lack of memory"):
            verdict = circuits.confirm(toy)
        study = circuits.study_text(model, TEXT)
        (row,) = circuits.run_survey(["toy"], tmp_path).models
    assert verdict.checks == expected.checks and "lack of memory" in repr(verdict)
    assert study.heads == ("L1H0",) and "lack of memory" in repr(study)
    assert row["verdict"] == "confirmed" and "lack of memory" in row["circuit"]["notes"][-1]
    assert not list(tmp_path.glob("results/*.json"))  # So that the next run tries the search again.


def test_a_refused_extra_costs_no_report(tmp_path, monkeypatch):
    monkeypatch.setattr(running_text, "study_windows", refuse)
    report = circuits.report(reading(tiny("gpt2")), text=TEXT, n_sequences=4, early=5, late=20)
    assert report.in_context and "study of the text could not be made" in report.save(tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    "module, step, note",
    [
        (search.Search, "find_backups", "search for backups is missing"),
        (search.ExactRuns, "effects", "scores only rank them"),
        (faithfulness, "evaluate", "measure of the circuit is missing"),
        (discover, "score_on_repeats", "labelling of heads is missing"),
    ],
)
def test_a_lack_of_memory_after_the_search_costs_no_circuit(module, step, note, toy, tmp_path, monkeypatch):
    def failing(*_):
        raise ERRORS[0]

    monkeypatch.setattr(module, step, failing)
    circuit = circuits.discover(toy)
    assert (circuit.status, len(circuit.edges), circuit.accuracy) == ("found", 4, 1) and note in repr(circuit)
    assert all(circuit.plot(kind) for kind in ("graph", "curve", "evidence"))
    assert circuits.load_result(circuits.save_result(circuit, tmp_path / "c.json")).at(4) == circuit.at(4)
