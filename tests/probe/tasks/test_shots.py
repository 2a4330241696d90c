"""Tasks whose prompts begin with other rows and their answers."""

import numpy as np
import pytest
from families import byte_tokenizer, reading, tiny
from few_shot_models import FUNCTION_HEAD, adding_model, adding_task, labelling_task
from hypothesis import given
from hypothesis import strategies as st

import circuits
from circuits import CircuitsError, CircuitsWarning, Task

pytestmark = [
    pytest.mark.filterwarnings("ignore:clean and corrupt hardly differ"),
    pytest.mark.usefixtures("no_trials"),
]
LETTERS = [{"small": letter, "large": letter.upper()} for letter in "abcdefghijklmnop"]
ARROW = dict(clean="{small}>", answer="{large}", verbatim=True)


@pytest.fixture(scope="module")
def model():
    return reading(tiny("gpt2", vocab_size=300), byte_tokenizer())


def lines(model, task, which):
    """For each example, its lines as (input, answer). The last line's answer is empty."""
    tokens = getattr(task, which)
    texts = [model.tokenizer.decode(row[1:length]) for row, length in zip(tokens, task.lengths, strict=True)]
    return [[tuple(line.split(">")) for line in text.split("\n")] for text in texts]


@given(shots=st.integers(1, 7), seed=st.integers(0, 99))
def test_shots_are_other_rows_and_the_corrupt_prompt_has_no_right_answer(model, shots, seed):
    task = Task.from_template(model, LETTERS, **ARROW, shots=shots, seed=seed)
    shown = set()
    for row, clean, corrupt in zip(LETTERS, lines(model, task, "clean"), lines(model, task, "corrupt"), strict=True):
        assert clean[-1] == corrupt[-1] == (row["small"], "")
        inputs = [small for small, _ in clean]
        assert len(set(inputs)) == shots + 1 and inputs == [small for small, _ in corrupt]
        assert all(large == small.upper() for small, large in clean[:-1])
        assert all(large not in (small.upper(), row["large"]) for small, large in corrupt[:-1])
        assert shots == 1 or sorted(large for _, large in clean) == sorted(large for _, large in corrupt)
        shown |= {large.lower() for _, large in clean + corrupt}
    held_out = {row["small"] for row, of_row in zip(LETTERS, task.shots, strict=True) if of_row.is_held_out}
    assert len(held_out) == 8 and not held_out & shown


def test_a_seed_fixes_the_task_and_the_zero_shot_prompts_follow_a_subset(model):
    first, same, other = (Task.from_template(model, LETTERS, **ARROW, shots=3, seed=seed) for seed in (1, 1, 2))
    assert first.provenance == same.provenance and lines(model, first, "clean") != lines(model, other, "clean")
    assert lines(model, first.subset([4, 2]).zero_shot, "clean") == [[("e", "")], [("c", "")]]


def test_the_shown_inputs_and_answers_are_spans(model):
    task = Task.from_template(model, LETTERS, **ARROW, shots=2)
    assert task.named_spans[0] == {"shown_small": (1, 5), "shown_answer": (3, 7), "small": (9,)}


@pytest.mark.parametrize(
    "clean, answer", [("{small}>", "{large}"), ("{mark}{small}>", "{large}."), ("{small}>", "{both}")]
)
def test_no_prompt_shows_its_own_answer_by_a_repeat_or_a_reverse(model, clean, answer):
    rows = [*LETTERS, *({"small": row["large"], "large": row["small"]} for row in LETTERS), *LETTERS]
    rows = [row | {"mark": "#", "both": [row["large"] * 2, row["large"]]} for row in rows]
    task = Task.from_template(model, rows, clean, answer, shots=6, verbatim=True)
    for row, shown in zip(rows, lines(model, task, "clean"), strict=True):
        assert row["small"].lower() not in {small[-1].lower() for small, _ in shown[:-1]}
    assert len({(row["small"].lower(), shots.is_held_out) for row, shots in zip(rows, task.shots, strict=True)}) == 16


def test_mirrored_pairs_stay_on_one_side_and_no_shot_answers_the_corrupt_prompt(model):
    def task_with_partners(partner):
        rows = [row | {"other": LETTERS[partner(index)]["small"]} for index, row in enumerate(LETTERS)]
        return Task.from_template(model, rows, **ARROW, corrupt="{other}>", shots=4)

    sides = [shots.is_held_out for shots in task_with_partners(lambda index: index ^ 1).shots]
    assert sides[::2] == sides[1::2] and any(sides)
    for corrupt in lines(model, task_with_partners(lambda index: index - 1), "corrupt"):
        assert len({small for small, _ in corrupt}) == 5


def test_the_shuffle_follows_no_rule(model):
    task = Task.from_template(model, LETTERS, **ARROW, shots=7)
    shown = {line for corrupt in lines(model, task, "corrupt") for line in corrupt[:-1]}
    assert len(shown) > 35  # Of the 56 wrong lines that eight rows allow.


def test_answers_move_among_those_of_their_length_so_that_the_prompts_line_up(model):
    rows = [row | {"large": row["large"] * (1 + index % 2)} for index, row in enumerate(LETTERS)]
    task = Task.from_template(model, rows, **ARROW, shots=4)
    for clean, corrupt in zip(lines(model, task, "clean"), lines(model, task, "corrupt"), strict=True):
        assert [len(large) for _, large in clean] == [len(large) for _, large in corrupt]
        assert all(before != after for before, after in zip(clean[:-1], corrupt[:-1], strict=True))

    rows = [row | {"large": row["large"] * (1 + index)} for index, row in enumerate(LETTERS[:8])]
    with pytest.warns(CircuitsWarning, match="stand at other positions in the corrupt prompt"):
        Task.from_template(model, rows, **ARROW, shots=2)


def test_with_a_corrupt_template_the_shots_stay_as_they_are(model):
    task = Task.from_template(model, LETTERS, **ARROW, corrupt="?>", shots=2)
    for clean, corrupt in zip(lines(model, task, "clean"), lines(model, task, "corrupt"), strict=True):
        assert corrupt == [*clean[:-1], ("?", "")]


@pytest.mark.parametrize(
    "rows, shots, message",
    [
        (LETTERS[:5], 5, "shots=5 needs 6 different rows, and there are 5"),
        (LETTERS[:3] * 4, 5, "there are 3"),
        ([row | {"large": "A"} for row in LETTERS], 2, "all rows have the same answer"),
        ([row | {"small": row["small"] * 20} for row in LETTERS], 5, "the context is 96"),
        (LETTERS, -1, "shots must be"),
    ],
)
def test_bad_requests(model, rows, shots, message):
    with pytest.raises(CircuitsError, match=message):
        Task.from_template(model, rows, **ARROW, shots=shots)


def test_the_other_analyses_find_the_planted_mechanism(short_search):
    model = adding_model()
    task = adding_task(model)
    assert (task.accuracy(model), task.zero_shot.accuracy(model)) == (1, 0)
    at_answers = circuits.patch_heads(model, task, positions="shown_answer").effects
    assert np.argwhere(at_answers > 1).tolist() == [[0, 1]]  # The head that brings the shown answer to the MLP.

    circuit = circuits.discover(model, task)
    assert {FUNCTION_HEAD, "L2H0", "MLP0"} <= set(circuit.nodes) and circuit.faithfulness > 0.9
    groups = {
        node: (row["reads"], row["writes"])
        for row in circuits.explain(model, task, circuit).groups
        for node in row["nodes"]
    }
    assert groups[FUNCTION_HEAD] == ("shown_answer", "END")
    audit = circuits.audit(model, task, circuit, seeds=0)
    assert audit.checks[0].status == "pass"
    assert {row["row"] for row in audit.examples} == {
        row for row, shots in zip(task.rows, task.shots, strict=True) if shots.is_held_out
    }


def test_commands_take_shots(cli, toy, tmp_path):
    rows = [f"{item},{50 + item % 2},{60 + item % 2}" for item in range(1, 41)]
    (tmp_path / "rows.csv").write_text("\n".join(["item,kind,label", *rows]))
    template = ("--clean", "{item} {kind}", "--answer", "{label}")
    found = cli.json("ablate", "toy", tmp_path / "rows.csv", "L1H0", *template, "--shots", 8)
    assert found["effect"] == pytest.approx(circuits.ablate(toy, labelling_task(toy), "L1H0").effect)
    assert "--shots needs a template" in cli.error("patch", "toy", tmp_path / "rows.csv", "--shots", 2)
