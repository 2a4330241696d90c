"""Surveys of training runs: finding the checkpoints, the step of the change, and a task across the steps."""

import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import peft
import pytest
import scipy.stats
import torch
from families import tiny, word_tokenizer
from transformers import AutoModelForCausalLM

import circuits
from circuits import CircuitsError, CircuitsWarning
from circuits.probe.induction.phase_change import phase_change_step
from circuits.studies.survey import jobs
from circuits.studies.survey.find_checkpoints import find_models
from circuits.studies.survey.survey_table import leading_heads, warn_of_different_probes

pytestmark = pytest.mark.usefixtures("short_search")

STORED = Path(__file__).parent.parent / "stored"
PAIRS = (
    "clean,corrupt,answer,wrong_answer\nMary gave to,John gave to,Mary,John\nA said the,B said the,A,B\nC to,A to,C,A\n"
)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def measured(monkeypatch):
    """The folders' names of the models that are measured."""
    names, measure = [], jobs._measure_model
    monkeypatch.setattr(jobs, "_measure_model", lambda job: names.append(Path(job.location).name) or measure(job))
    return names


def save_checkpoints(folder, *steps):
    """Lay out a folder as a `Trainer` does. A step is the seed of its weights."""
    for step in steps:
        tiny("gpt2", seed=step).save_pretrained(f"{folder}/checkpoint-{step}")


def write_state(folder, **state):
    Path(folder, "trainer_state.json").write_text(json.dumps(state))


def survey(names, *arguments, **options):
    return circuits.run_survey(names, *arguments, n_sequences=4, **options)


def steps_of(result):
    return [row["step"] for row in result.models]


def save_toy_run(folder, sharpness_by_step):
    """The toy predicts no repeat while its attention is blunt."""
    for step, sharpness in sharpness_by_step.items():
        circuits.save(circuits.handbuilt.induction_model(sharpness=sharpness), f"{folder}/checkpoint-{step}")


@pytest.mark.parametrize(
    "names",
    [
        ["out"],
        ["out/"],
        ["out/checkpoint-100", "out/checkpoint-20/", "out/checkpoint-3"],
        ["out/checkpoint-20", "./out", "out"],
    ],
)
def test_checkpoints_are_found_and_ordered_by_step(names):
    for name in ("checkpoint-3", "checkpoint-20", "checkpoint-100", "tmp-checkpoint-120", "checkpoint-best", "runs"):
        os.makedirs(f"out/{name}")
    Path("out/checkpoint-7").touch()
    Path("out/config.json").touch()  # Without weights, this is no final model.
    assert [(model.run, model.step) for model in find_models(names)] == [("out", 3), ("out", 20), ("out", 100)]


def test_revisions_are_ordered_within_their_run_and_other_models_stay_in_place():
    stages = find_models(["c/d@stage1-step900", "c/d@stage2-step20"])
    assert [(model.run, model.step) for model in stages] == [("c/d@stage1", 900), ("c/d@stage2", 20)]
    found = find_models(["toy", "a/b@step1000", "c/d@stage1-step20-tokens1B", "a/b@main", "a/b@step512"])
    expected = [(None, None), ("a/b", 512), ("a/b", 1000), ("c/d@stage1", 20), (None, None)]
    assert [(model.run, model.step) for model in found] == expected


@pytest.mark.parametrize(
    "accuracies, step", [([0.1, 0.49, 0.5, 0.2, 1], 20), ([0, 0.4], None), ([0.9, 1], None), ([], None)]
)
def test_the_change_is_the_first_rise_to_one_half(accuracies, step):
    assert phase_change_step([{"step": 10 * i, "accuracy": value} for i, value in enumerate(accuracies)]) == step


def test_the_step_of_the_change_is_named_and_drawn_for_each_run(cli):
    save_toy_run("out", {5: 1e-3, 30: 2e-3, 200: 20, 1000: 21})
    save_toy_run("flat", {10: 3e-3, 20: 4e-3})
    content = cli.json("survey", "out/", "-o", "out/survey", "--sequences", 4)
    assert [row["step"] for row in content["models"]] == [5, 30, 200, 1000] and content["change_step"] == 200
    assert "reaches 50% at step 200" in cli.text("survey", "out/", "-o", "out/survey", "--sequences", 4)
    figure = survey(Path("out"), "out/survey").plot()
    assert list(figure.data[0].x) == [5, 30, 200, 1000]
    assert (figure.layout.xaxis.type, figure.layout.shapes[0].x0) == ("category", 2)

    both = survey([os.path.abspath("out"), "flat"], "out/survey")
    assert both.change_step is None and [run["change_step"] for run in both.runs] == [200, None]
    assert [curve.name for curve in both.plot().data if curve.showlegend] == ["out (change at step 200)", "flat"]
    late = survey(["out/checkpoint-200", "out/checkpoint-1000"], "out/survey")
    assert late.change_step is None and "already at the first checkpoint" in repr(late)


@pytest.mark.slow
def test_a_run_that_grows_is_resumed_and_its_final_model_counts_once(measured):
    save_checkpoints("out", 20, 100)
    os.mkdir("out/checkpoint-120")
    result = survey("out", "out")
    assert steps_of(result) == [20, 100, 120] and "error" in result.models[2] and result.change_step is None
    assert list(result.plot().data[0].x) == [20, 100]

    save_checkpoints("out", 120)
    tiny("gpt2", seed=120).save_pretrained("out")
    measured.clear()
    assert steps_of(survey("out", "out")) == [20, 100, 120] and not {"checkpoint-20"} & set(measured)

    write_state("out", global_step=130, best_model_checkpoint="elsewhere/checkpoint-120")
    assert steps_of(survey("out", "out")) == [20, 100, 120]
    tiny("gpt2", seed=130).save_pretrained("out")
    assert steps_of(survey("out", "out")) == [20, 100, 120, 130]
    write_state("out", global_step=130, best_model_checkpoint="out/checkpoint-60")
    assert find_models(["out"])[-1].step is None
    os.remove("out/trainer_state.json")
    result = survey("out", "out")
    assert steps_of(result) == [20, 100, 120, None] and list(result.plot().data[0].x) == [20, 100, 120]


@pytest.mark.slow
def test_adapters_are_checkpoints_too():
    tiny("llama").save_pretrained("base")
    for step in (10, 5):
        torch.manual_seed(step)
        config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config).save_pretrained(
            f"out/checkpoint-{step}"
        )
    shutil.copytree("out/checkpoint-10", "out", dirs_exist_ok=True)
    result = survey("out")
    assert steps_of(result) == [5, 10] and len({row["weights_sha256"] for row in result.models}) == 2


def test_the_folder_of_train_is_its_final_model_and_its_subfolder_all_checkpoints(cli):
    circuits.train("run", steps=2)
    assert [(model.run, model.step) for model in find_models(["run/checkpoints"])] == [("run", s) for s in range(3)]
    assert "For its steps, survey run/checkpoints" in cli.text("survey", "run", "--sequences", 4)


def test_a_file_of_pairs_is_followed_with_the_tokenizer_at_the_top(cli, measured):
    save_checkpoints("out", 2, 10)
    word_tokenizer().save_pretrained("out")
    Path("pairs.csv").write_text(PAIRS)
    command = ("survey", "out", "--task", "pairs.csv", "-o", "result", "--sequences", 4)
    content = cli.json(*command)

    peaks = {}
    for row in content["models"]:
        model, tokenizer = tiny("gpt2", seed=row["step"]), word_tokenizer()
        differences = []
        for clean, _, *answers in (line.split(",") for line in PAIRS.splitlines()[1:]):
            logits = model(torch.tensor([[0, *tokenizer.encode(clean)]])).logits[0, -1].detach()
            right, wrong = (tokenizer.convert_tokens_to_ids(f" {answer}") for answer in answers)
            differences.append(float(logits[right] - logits[wrong]))
        low, high = scipy.stats.t.interval(0.95, 2, np.mean(differences), scipy.stats.sem(differences))
        found = row["metric"], row["metric_low"], row["metric_high"]
        assert found == pytest.approx((np.mean(differences), low, high), abs=1e-3)
        for effect in row["effects"]:
            peaks[effect["head"]] = max(peaks.get(effect["head"], 0), abs(effect["effect"]))
    assert content["leading_heads"] == sorted(peaks, key=peaks.get, reverse=True)[:5]

    assert "logit_diff goes from" in cli.text(*command) and len(measured) == 2  # It replaces its own CSV, too.
    assert "leading heads" in Path("result/survey.html").read_text()
    Path("pairs.csv").write_text(PAIRS.replace("C to,A to,C,A", "C to,B to,C,B"))
    survey("out/checkpoint-2", "result", "pairs.csv")
    result = survey("out/checkpoint-2", "result", "pairs.csv", metric="logprob")
    assert len(measured) == 4 and result.models[0]["metric"] < 0 and result.plot("task").data


def test_a_task_of_ids_goes_to_an_executors_workers(toy, measured):
    class Pickling(ThreadPoolExecutor):
        def submit(self, *call):
            return super().submit(*pickle.loads(pickle.dumps(call)))

    save_toy_run("out", {1: 1e-3, 2: 20})
    task = circuits.induction_task(toy)
    with Pickling(2) as executor:
        result = survey("out", "result", task, metric="accuracy", executor=executor)
    first, last = result.models
    assert first["metric"] < 0.2 and last["metric"] == 1 and last["does_task"] and result.leading_heads[0] == "L1H0"
    expected = circuits.patch_heads(toy, task, metric="accuracy").effects.flatten()
    assert [row["effect"] for row in last["effects"]] == pytest.approx(expected)
    curves = {curve.name: list(curve.y) for curve in result.plot("task").data}
    assert curves["L1H0"] == list(result.to_frame()["effect_L1H0"]) and curves["clean prompts"] == [first["metric"], 1]

    loaded = circuits.load_result(circuits.save_result(result, "saved.json"))
    assert loaded.to_dict() == survey("out", "result", task, metric="accuracy").to_dict() and len(measured) == 2
    assert {circuits.load_result(path).models[0]["step"] for path in Path("result/results").iterdir()} == {1, 2}
    survey("out/checkpoint-1", "result", task.subset([0, 1]), metric="accuracy")
    assert len(measured) == 3


def test_a_head_that_led_for_a_while_or_works_against_the_task_is_a_leading_head():
    rows = [
        {"effects": [{"head": f"L0H{h}", "effect": e} for h, e in enumerate(effects)]}
        for effects in ([3, 0, 1], [0, -4, 2])
    ]
    assert leading_heads(rows) == ("L0H1", "L0H0", "L0H2")


def test_checkpoints_that_tokenise_the_task_differently_give_a_warning():
    save_checkpoints("out", 1, 2)
    word_tokenizer().save_pretrained("out/checkpoint-1")
    word_tokenizer(bos=False).save_pretrained("out/checkpoint-2")
    Path("pairs.csv").write_text(PAIRS)
    with pytest.warns(CircuitsWarning, match="tokenise the task differently"):
        survey("out", task="pairs.csv")


def test_ids_and_context_reach_the_verdict_and_decide_what_is_reused(cli, measured):
    (row,) = cli.json("survey", "toy", "-o", "out", "--sequences", 4, "--tokens", "3-30,40", "--context", 24)["models"]
    assert (row["circuit"]["provenance"]["probe_tokens"], row["circuit"]["provenance"]["probe_context"]) == (
        "3-30,40",
        24,
    )
    survey("toy", "out", tokens=np.array([40, *range(3, 31)]), context=24)
    assert len(measured) == 1
    survey("toy", "out", tokens=range(3, 31), context=24)
    assert len(measured) == 2
    for bad in ("1-63", 5, [], [[1, 2]] * 6, [-1] * 6, [0.5] * 6):
        with pytest.raises(CircuitsError, match="token"):
            survey("toy", tokens=bad)


@pytest.mark.filterwarnings("error")
def test_checkpoints_that_predict_repeats_of_different_ids_give_a_warning():
    def row(verdict, **provenance):
        return {"model": "m", "revision": None, "run": "out", "verdict": verdict, "circuit": {"provenance": provenance}}

    warn_of_different_probes([row("absent"), row("confirmed", probe_tokens="1-63")])
    with pytest.warns(CircuitsWarning, match="different ids or lengths"):
        warn_of_different_probes([row("unconfirmed", probe_context=16), row("confirmed")])


def test_a_bad_task_is_refused_before_any_model_is_loaded(cli, task, measured):
    Path("pairs.csv").write_text(PAIRS + "A,,B,C\n")
    assert "1 of 4 pairs cannot be used" in cli.error("survey", "toy", "--task", "pairs.csv")
    assert "missing.csv" in cli.error("survey", "toy", "--task", "missing.csv")
    assert "needs a task" in cli.error("survey", "toy", "--metric", "accuracy")
    assert "need --task" in cli.error("survey", "toy", "--skip-bad")
    with pytest.raises(CircuitsError, match="must be one of"):
        survey("toy", task=task, metric="kl")
    assert not measured


def test_a_stored_survey_of_revisions_gains_its_steps():
    content = json.loads((STORED / "result-v1/Survey.json").read_text())
    row = content["models"][0]
    content["models"] = [row | {"revision": "step80"}, row | {"revision": "step0", "accuracy": 0.0}]
    Path("old.json").write_text(json.dumps(content))
    result = circuits.load_result("old.json")
    assert steps_of(result) == [80, 0] and result.change_step == 80 and list(result.plot().data[0].x) == [0, 80]
