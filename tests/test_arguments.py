"""Arguments as notebooks make them, and calls under torch's modes."""

import json
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from analyses import ANALYSES, ON_A_TASK, TEXT
from families import tiny

import circuits
from circuits import CircuitsError, cost, handbuilt, limits

pytestmark = [pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning"), pytest.mark.usefixtures("short_search")]
# Each takes a model, a task, and the type of its whole numbers.
WITH_NUMBERS = {
    "score_heads": lambda m, t, n: circuits.score_heads(m, seed=n(3), n_sequences=n(100)),
    "report": lambda m, t, n: circuits.report(m, seed=n(3), n_sequences=n(4), text=TEXT, early=n(5), late=n(20)),
    "attention": lambda m, t, n: circuits.attention(m, (n(1), n(0)), [n(1), n(2)], seed=n(1)),
    "patch_heads": lambda m, t, n: circuits.patch_heads(m, t, top=n(2), memory_mb=n(100)),
    "induction_task": lambda m, t, n: circuits.ablate(
        m, circuits.induction_task(m, seed=n(1), n_sequences=n(3)), "0.0"
    ),
    "ov_table": lambda m, t, n: circuits.ov_table(m, (n(1), n(0)), n(20), seed=n(1)),
    "qk_table": lambda m, t, n: circuits.qk_table(m, "L1H0", tokens=[n(3), n(5)], distance=n(2)),
    "ov_copying": lambda m, t, n: circuits.ov_copying(m, n_tokens=n(40), seed=n(1)),
    "in_context": lambda m, t, n: circuits.in_context_score(
        m, TEXT, early=n(5), late=n(20), span=n(2), max_passages=n(2)
    ),
    "study_text": lambda m, t, n: circuits.study_text(m, TEXT, "1.0", "mean", n(9), n(30), draws=n(1), seed=n(1)),
    "profile_heads": lambda m, t, n: circuits.profile_heads(m, "1.0", pairs={n(3): n(4), 5: 6}, n_sequences=n(4)),
    "reach": lambda m, t, n: circuits.reach(m, [n(90)], n_sequences=n(3), seed=n(1)),
    "train": lambda m, t, n: circuits.train(
        "run", steps=n(2), layers=n(1), heads=n(2), period=n(8), seed=n(1), overwrite=True
    ),
    "survey": lambda m, t, n: circuits.run_survey("toy", f"out-{n.__name__}", seed=n(1), n_sequences=n(4)),
    "run_toy": lambda m, t, n: handbuilt.run_toy(
        vocab_size=n(100), length=n(70), order=n(2), n_sequences=n(3), seed=n(1)
    ),
    "induction_model": lambda m, t, n: circuits.composition(handbuilt.induction_model(n(100), n(100), order=n(2))),
    "planted": lambda m, t, n: circuits.composition(handbuilt.planted("toy", disguise=n(1)).model),
    "cost": lambda m, t, n: cost.estimate(
        cost.from_sizes(layers=n(90), width=n(120), heads=n(4), window=n(99)), n(100)
    ),
    "dilution": lambda m, t, n: limits.dilution([n(8), n(100)]),
    "sensitivity": lambda m, t, n: limits.sensitivity([n(127)], width=n(100), seed=n(1)),
    "rank_collapse": lambda m, t, n: limits.rank_collapse(n(127), tokens=n(4), width=n(100), seed=n(1)),
    "linear_attention": lambda m, t, n: limits.linear_attention([n(127)], width=n(100), seed=n(1)),
}


@contextmanager
def torch_set_to(mode, default_dtype):
    torch.set_default_dtype(default_dtype)
    try:
        with mode():
            yield
        assert torch.get_default_dtype() == default_dtype
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "inference, float64": partial(torch_set_to, torch.inference_mode, torch.float64),
    "autocast, bfloat16": partial(torch_set_to, partial(torch.autocast, "cpu", torch.bfloat16), torch.bfloat16),
}


def patched_under_a_mean(folder, task):
    model = circuits.load(folder)
    with circuits.ablated(model, "L1H1", "mean", reference="A B C"):
        return circuits.patch_heads(model, task)


# Each takes a model's folder and a task, and builds or loads whatever it studies.
BUILDERS = {
    name: partial(WITH_NUMBERS[name], n=int)
    for name in ("train", "run_toy", "planted", "dilution", "sensitivity", "rank_collapse", "linear_attention")
} | {
    "discover": lambda *_: circuits.discover(circuits.load("toy")),
    "disguised": lambda *_: circuits.score_heads(handbuilt.planted("zoo", disguise=1).model),
    "ablated": patched_under_a_mean,
}


@pytest.mark.parametrize("name", WITH_NUMBERS)
def test_numpy_integers_are_integers(name, worded_model, task, tmp_path, monkeypatch, no_trials):
    monkeypatch.chdir(tmp_path)
    own, small = (WITH_NUMBERS[name](worded_model, task, kind) for kind in (int, np.int8))
    assert json.dumps(small.to_dict()) == json.dumps(own.to_dict())


@pytest.fixture(scope="module", params=MODES)
def mode_and_model(request, worded):
    with MODES[request.param]():
        return MODES[request.param], circuits.load(worded)


@pytest.mark.parametrize("name", ANALYSES)
def test_torchs_modes_change_no_result(name, mode_and_model, usual_result, task, trials_once):
    mode, model = mode_and_model
    with mode():
        found = ANALYSES[name](model, task)
    assert found.to_dict() == usual_result(name).to_dict()


@pytest.mark.parametrize("name", BUILDERS)
def test_torchs_modes_change_nothing_that_is_built(name, worded, task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = BUILDERS[name](worded, task).to_dict()
    for mode in MODES:
        with MODES[mode]():
            found = BUILDERS[name](worded, task)
        assert found.to_dict() == expected, mode


@pytest.mark.parametrize("bridged", [False, True])
def test_a_model_made_under_inference_mode_has_gradients(bridged, task):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    with torch.inference_mode():
        model = tiny("llama")
        model = build_bridge_from_module(model, "LlamaForCausalLM", hf_config=model.config) if bridged else model
    found, expected = (circuits.patch_heads(one, task, top=2).estimates for one in (model, tiny("llama")))
    assert found == pytest.approx(expected, abs=1e-6)


def test_a_bare_number_is_a_list_of_one(toy):
    assert [row["length"] for row in circuits.reach(toy, 32).lengths] == [32]
    for length in (4096, "4k", np.array(4096)):
        assert [row["length"] for row in cost.estimate("gpt3", lengths=length).lengths] == [2048, 4096]
    for experiment in (limits.dilution, limits.sensitivity, limits.linear_attention, limits.time_attention):
        assert experiment(16).x.tolist() == [16]


@pytest.mark.parametrize("ids", [[1.5, 2.0], torch.tensor([1.0, 2.0]), [True, False], torch.ones(2, 2, 2, dtype=int)])
def test_what_is_no_sequence_of_token_ids_is_refused(toy, ids):
    with pytest.raises(CircuitsError, match="whole numbers|must have shape"):
        circuits.attention(toy, "L0H0", ids)


@pytest.mark.parametrize("name", ON_A_TASK)
@pytest.mark.parametrize("file", ["pairs.csv", Path("pairs.csv")])
def test_a_file_name_in_place_of_a_task_says_what_to_do(toy, name, file):
    with pytest.raises(CircuitsError, match="Task.from_prompts makes one"):
        ON_A_TASK[name](toy, file)


def test_a_survey_refuses_a_loaded_model(toy):
    for names in (toy, [toy], ["toy", tiny("gpt2")]):
        with pytest.raises(CircuitsError, match="names and folders, not a"):
            circuits.run_survey(names)


@pytest.mark.parametrize("analysis", [circuits.patch_heads, partial(circuits.faithfulness, circuit=["L1H1"])])
def test_a_warning_points_at_the_users_line(llama, task, analysis):
    same = circuits.Task(task.clean, task.clean, task.positions, task.answers)
    with pytest.warns(circuits.CircuitsWarning, match="hardly differ") as caught:
        analysis(llama, same)
    assert [warning.filename for warning in caught] == [__file__]
