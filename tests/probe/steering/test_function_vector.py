"""The whole experiment, on models in which it is known what does the learning."""

import numpy as np
import pytest
import torch
from few_shot_models import ARROW, FUNCTION_HEAD, INDUCTION_HEAD, adding_model, adding_task, labelling_task
from scipy.stats import multinomial

import circuits
from circuits import CircuitsError
from circuits.probe.stats import paired_difference
from circuits.probe.steering.kinds_of_head import Ablations

pytestmark = [pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning"), pytest.mark.usefixtures("no_trials")]


@pytest.fixture(scope="module")
def model():
    return adding_model()


@pytest.fixture(scope="module")
def result(model):
    return circuits.function_vector(model, adding_task(model), heads=1)


def test_a_planted_function_head_is_found_and_the_task_rests_on_it(result):
    assert (result.function_heads, result.induction_heads) == ((FUNCTION_HEAD,), (INDUCTION_HEAD,))
    assert result.rests_on == ("function",)
    assert result.summary.endswith("The task rests on function heads, and clearly less on induction heads.")
    assert {name: value for name, value in result.accuracy.items() if not np.isnan(value)} == {
        "few_shot": 1,
        "zero_shot": 0,
        "steered": 1,
        "random": 0,
        "induction_vector": 0,
        "without_function": 0,
        "without_induction": 1,
        "without_random": 1,
    }


def test_its_vector_is_the_planted_direction_and_steers_the_model(model, result):
    assert np.allclose(result.vector, np.eye(len(result.vector))[-1], atol=1e-4)  # The block `task` is the last.
    prompt = torch.tensor([[0, 5, ARROW]])
    with circuits.steered(model, result.vector, result.layer, result.strength):
        assert model(prompt)[0, -1].argmax() == 29
    assert model(prompt)[0, -1].argmax() != 29


def test_nothing_is_chosen_on_a_row_that_is_reported(model, result):
    task, held_out = adding_task(model), set(result.provenance["held_out_rows"])
    shown = {row for shots in task.shots for row in shots.rows}
    assert len(held_out) == 12 and not held_out & (shown | set(result.provenance["choosing_rows"]))

    # With other answers in the held-out rows, the choices stay and the accuracies fall.
    is_held_out = torch.tensor([row in held_out for row in task.rows])[:, None]
    answers = task.answers.where(~is_held_out, 1)
    changed = task.copy_with(answers=answers, zero_shot=task.zero_shot.copy_with(answers=answers), full_answers=())
    other = circuits.function_vector(model, changed, heads=1)
    assert (other.heads[0], other.layer, other.strength) == (result.heads[0], result.layer, result.strength)
    assert other.accuracy["steered"] == 0 and "no clear gain" in other.summary


def test_a_task_that_is_done_by_copying_rests_on_induction_heads(toy):
    result = circuits.function_vector(toy, labelling_task(toy))
    assert (result.function_heads, result.induction_heads, result.rests_on) == ((), ("L1H0",), ("induction",))
    assert result.vector is None and "there is no function vector" in result.summary
    # Its mean output helps, but as much if it is taken on shuffled prompts.
    assert (
        result.heads[0]["head"] == "L1H0" and result.heads[0]["shuffled_effect"] > 0.8 * result.heads[0]["effect"] > 0
    )


def test_it_stops_if_the_shots_do_not_help(model, runs):
    task = adding_task(model, offset=30)
    result = circuits.function_vector(model, task)
    assert not result.shots_help and result.summary.startswith("The shots do not clearly help")
    assert (result.heads, result.vector, result.accuracy["few_shot"]) == ((), None, 0)
    assert np.isnan(result.accuracy["steered"]) and result.plot().data


@pytest.mark.parametrize(
    "without, rests_on, sentence",
    [
        (dict(function=5, induction=30, random=29), ("function",), "function heads, and clearly less on induction"),
        (dict(function=5, induction=6, random=29), ("function", "induction"), "function heads and on induction heads."),
        (dict(function=22, induction=26, random=30), ("function",), "It may rest as much on induction heads."),
        (dict(function=28, induction=29, random=30), (), "cannot tell"),
        (dict(function=5, induction=30, random=6), (), "cannot tell"),
        (dict(function=30, induction=30, shared=2, random=30), ("shared",), "rests on heads that are both"),
    ],
)
def test_the_sentence_says_only_what_the_intervals_show(without, rests_on, sentence):
    ablations = Ablations(np.ones(30), {kind: 1.0 * (np.arange(30) < n_right) for kind, n_right in without.items()})
    assert ablations.rests_on == rests_on and sentence in ablations.sentence


@pytest.mark.parametrize("n_rows", [6, 13, 32])
@pytest.mark.parametrize("share_that_differs", [0.1, 0.5, 1])
def test_two_equal_accuracies_are_seldom_called_different(n_rows, share_that_differs):
    """The rate is exact: it sums over every count of rows that each side alone gets right."""
    chances, rate = [share_that_differs / 2, share_that_differs / 2, 1 - share_that_differs], 0
    for won, lost in np.ndindex(n_rows + 1, n_rows + 1):
        if lost < won <= n_rows - lost:
            counts = [won, lost, n_rows - won - lost]
            is_clear = paired_difference(np.repeat([1.0, 0, 0], counts), np.repeat([0, 1.0, 0], counts)).low > 0
            rate += is_clear * multinomial.pmf(counts, n_rows, chances)
    assert rate < 0.03


def test_bad_requests(model):
    with pytest.raises(CircuitsError, match="needs a task with shots"):
        circuits.function_vector(model, adding_task(model, shots=0))
    with pytest.raises(CircuitsError, match="without a template for corrupt"):
        circuits.function_vector(model, adding_task(model, corrupt=f"0 {{y}} {ARROW}"))
    with pytest.raises(CircuitsError, match="heads must be"):
        circuits.function_vector(model, adding_task(model), heads=0)
    rows = [{"x": x, "y": x + 24} for x in range(1, 7)]
    with pytest.raises(CircuitsError, match="under 3 different rows of this task are held out .* shots=3 needs 7"):
        circuits.function_vector(model, circuits.Task.from_template(model, rows, "{x}", "{y}", shots=3))


@pytest.mark.parametrize(
    "content, slot",
    [
        ("Adding 24\n\nOutput,INPUT\n{reversed}\n,\n", "input"),
        ("number,sum\n{}", "input"),
        ("sum,number\n{reversed}", "number"),
    ],
)
def test_the_command_reads_its_rows_as_they_are_typed(cli, model, result, content, slot, tmp_path):
    circuits.save(model, tmp_path / "model")
    pairs = [(x, x + 24) for x in range(1, 25)]
    lines = "\n".join(f"{x},{y}" for x, y in pairs)
    (tmp_path / "rows.csv").write_text(content.format(lines, reversed="\n".join(f"{y},{x}" for x, y in pairs)))
    arguments = ("function", tmp_path / "model", tmp_path / "rows.csv", "--clean", f"0 {{{slot}}} {ARROW}")
    found = cli.json(*arguments, "--shots", 3, "--heads", 1)
    assert (found["layer"], found["strength"], found["vector"]) == (result.layer, result.strength, list(result.vector))
    assert found["accuracy"]["steered"] == 1 and found["heads"][0]["head"] == FUNCTION_HEAD


def test_the_command_prints_its_tables_and_can_be_run_twice(cli, model, tmp_path):
    circuits.save(model, tmp_path / "model")
    (tmp_path / "rows.csv").write_text("\n".join(["input,output", *(f"{x},{x + 24}" for x in range(1, 25))]))
    arguments = ("function", tmp_path / "model", tmp_path / "rows.csv", "--clean", f"0 {{input}} {ARROW}")
    for _ in range(2):
        text = cli.text(*arguments, "--csv", tmp_path / "heads.csv", "--plot", tmp_path / "heads.html")
    assert "+ function vector 100%" in text and "The task rests on function heads" in text
