import json

import numpy as np
import pandas as pd
import pytest
import torch
from families import byte_tokenizer, reading, tiny
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import circuits
from circuits import CircuitsError, CircuitsWarning, Task
from circuits.probe.tasks.spans import spans_of

pytestmark = pytest.mark.filterwarnings("ignore:clean and corrupt hardly differ")
ROWS = [
    {"who": "Mary", "what": "the A", "whom": "John"},
    {"who": "John said", "what": "B", "whom": "Mary"},
    {"who": "John", "what": "B C", "whom": "Zoë"},
    {"who": "Mary said", "what": "C", "whom": "007"},
]
GAVE = dict(clean="{who} gave {what} to", answer="{whom}")


@pytest.fixture(scope="module")
def model():
    return reading(tiny("gpt2"))


def texts(task, which):
    return ["".join(example[which]).removeprefix("<s>") for example in task.token_texts]


def named(task, example=0):
    spans = spans_of(task)
    return [spans.names[index] for index in spans.at[example, : task.lengths[example]]]


def test_slots_are_spans_of_any_place_and_length(model):
    task = Task.from_template(model, ROWS, **GAVE)
    assert task.named_spans[:2] == ({"who": (1,), "what": (3, 4)}, {"who": (1, 2), "what": (4,)})
    assert named(task, 1) == ["other", "who", "who", "who+1", "what", "END"]


def test_a_template_gives_the_task_of_the_same_pairs_written_out(model):
    clean, corrupt = ["{who} gave {what} to", "{what} said {who}"], ["{who} said {what} to", "{what} gave {who}"]
    task = Task.from_template(model, ROWS, clean, "{whom}", corrupt, wrong_answer="NA")
    pairs = [
        dict(
            clean=clean[i % 2].format(**row),
            corrupt=corrupt[i % 2].format(**row),
            answer=row["whom"],
            wrong_answer="NA",
        )
        for i, row in enumerate(ROWS)
    ]
    assert task.provenance["task_sha256"] == Task.from_prompts(model, pairs).provenance["task_sha256"]


def test_rows_are_paired_by_the_lengths_of_their_slots(model):
    task = Task.from_template(model, ROWS, **GAVE)
    assert texts(task, "corrupt") == [texts(task, "clean")[partner] for partner in (2, 3, 0, 1)]
    assert task.wrong_answers is None


def test_a_partner_is_filled_into_the_rows_own_template(model):
    task = Task.from_template(model, [ROWS[0], ROWS[2]], ["{who} gave {what} to", "the {what} said {who}"], "{whom}")
    assert texts(task, "corrupt") == ["John gave B C to", "the the A said Mary"]


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 3)), min_size=2, max_size=20), st.integers(0, 3))
@pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
def test_a_row_is_kept_exactly_if_another_has_another_prompt_and_answer(toy, rows, seed):
    kept = [number for number, (a, b) in enumerate(rows, 1) if any(a != c and b != d for c, d in rows)]
    arguments = toy, [{"a": a, "b": b} for a, b in rows], "0 {a} 11", "{b}"
    if not kept:
        with pytest.raises(CircuitsError, match="cannot be"):
            Task.from_template(*arguments, seed=seed, skip_bad=True)
        return
    task = Task.from_template(*arguments, seed=seed, skip_bad=True)
    assert list(task.rows) == kept
    for clean, corrupt, answer in zip(task.clean[:, 1], task.corrupt[:, 1], task.answers[:, 0], strict=True):
        assert clean != corrupt and any(a == corrupt and b != answer for a, b in rows)


def test_the_seed_draws_the_partners(toy):
    rows = [{"a": index, "b": index + 1} for index in range(1, 30)]
    first, again, other = (Task.from_template(toy, rows, "0 {a}", "{b}", seed=seed).corrupt for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_row_without_a_partner_is_refused_or_skipped(model):
    rows = [*ROWS, {"who": "A B C", "what": "A", "whom": "B"}]
    with pytest.raises(CircuitsError, match="row 5: it cannot be paired.*3 in who, 1 in what.*skip_bad"):
        Task.from_template(model, rows, **GAVE)
    with pytest.warns(CircuitsWarning, match="1 of 5 pairs were skipped"):
        assert Task.from_template(model, rows, **GAVE, skip_bad=True).rows == (1, 2, 3, 4)


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(clean="{whose} gave"), r"slot \{whose\} names no column.*'who', 'what', 'whom'"),
        (dict(clean="{who.__class__} gave"), "plain column name"),
        (dict(clean="{who[0]} gave"), "plain column name"),
        (dict(clean="{who:>999999999} gave"), "plain column name"),
        (dict(answer="{whom!r}"), "answer has the slot {whom!r}"),
        (dict(clean="{} gave"), "plain column name"),
        (dict(clean="{who gave"), "brace"),
        (dict(clean="A gave", answer="B"), "no slot"),
        (dict(answer="whom"), "answer has no slot"),
        (dict(clean="{{who}} gave"), "clean has no slot"),
        (dict(clean=[]), "clean must be a template"),
        (dict(answer=None), "answer must be a template"),
        (dict(clean=["{who}"] * 2, corrupt=["{who}"] * 3), "2 templates and corrupt 3"),
        (dict(corrupt="{who} gave {whom} to"), "row 1: clean has 6 tokens and corrupt 5"),
    ],
)
def test_a_bad_template_is_refused(model, changes, message):
    with pytest.raises(CircuitsError, match=message):
        Task.from_template(model, ROWS, **(GAVE | changes))


@pytest.mark.parametrize(
    "name, content",
    [
        ("rows.csv", pd.DataFrame(ROWS).to_csv()),
        ("rows.csv", "Gifts\n\n" + pd.DataFrame(ROWS).rename(columns=str.upper).to_csv(sep=";", index=False) + ";;\n"),
        ("rows.tsv", pd.DataFrame(ROWS).map(" {} ".format).to_csv(sep="\t", index=False)),
        ("rows.json", json.dumps({"name": "gifts", "prompt_templates": ["{} gave"], "samples": ROWS})),
        (
            "rows.txt",
            "| who | what | whom |\n|---|:---:|---|\n" + "".join(f"| {' | '.join(row.values())} |\n" for row in ROWS),
        ),
        ("rows.jsonl", "\n".join(map(json.dumps, ROWS))),
    ],
)
def test_files_as_people_save_them(model, tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    expected = Task.from_template(model, ROWS, **GAVE)
    found = Task.from_template(model, tmp_path / name, **GAVE)
    assert (found.provenance, found.named_spans) == (expected.provenance, expected.named_spans)


def test_a_file_of_one_column_keeps_its_commas(model, tmp_path):
    (tmp_path / "rows.csv").write_text("word\nA to,\nB to,\n")
    assert texts(Task.from_template(model, tmp_path / "rows.csv", "{word} the", "{word}"), "clean")[0] == "A to, the"


def test_a_wrong_slot_gets_the_files_real_columns(model, tmp_path):
    (tmp_path / "rows.csv").write_text("Capitals,,\nCountry Name,Capital City,Pop (m)\nFrance,Paris,2\n")
    with pytest.raises(CircuitsError, match="which has 'Country Name', 'Capital City', 'Pop \\(m\\)'"):
        Task.from_template(model, tmp_path / "rows.csv", "{country} to", "{capital}")


@pytest.fixture(scope="module")
def by_bytes():
    return reading(tiny("gpt2", vocab_size=300), byte_tokenizer())


@pytest.mark.parametrize(
    "verbatim, clean, answer, expected",
    [
        (False, "x {a}y", "{b}", ("x ay", " 1")),
        (False, "x,{a}y", "[{b}, {b}]", ("x, ay", "[1, 1]")),
        (True, "x {a}y", "{b}", ("x  a\ny", " 1")),
    ],
)
def test_spaces_and_brackets(by_bytes, verbatim, clean, answer, expected):
    rows = [{"a": " a\n", "b": " 1"}, {"a": " b\n", "b": " 2"}, {"a": "", "b": " "}]
    task = Task.from_template(by_bytes, rows, clean, answer, verbatim=verbatim)
    assert (texts(task, "clean")[0], texts(task, "answer")[0]) == expected


def test_a_partner_from_another_template_is_judged_in_the_rows_own(model):
    rows = [{"who": "Mary", "what": "A", "whom": "B"}, {"who": "John", "what": "B", "whom": "C"}]
    task = Task.from_template(model, rows, ["{who} gave {what} to", "the {Who} said"], "{whom}")
    assert texts(task, "corrupt") == ["John gave B to", "the Mary said"]


def test_a_partner_shares_no_answer_if_it_can(toy):
    rows = [{"a": 1, "b": [7, 8]}, {"a": 2, "b": [8, 7]}, {"a": 3, "b": [7]}, {"a": 4, "b": [9]}]
    assert Task.from_template(toy, rows, "0 {a}", "{b}").corrupt[:3, 1].tolist() == [4, 4, 4]
    with pytest.raises(CircuitsError, match="all rows have the same answer"):
        Task.from_template(toy, rows[:2], "0 {a}", "{b}")


def test_an_answer_without_its_braces_gets_a_warning(model):
    with pytest.warns(CircuitsWarning, match="write {whom}"):
        Task.from_template(model, ROWS, GAVE["clean"], "whom", corrupt="{who} said {what} to")


def test_an_empty_cell_is_a_bad_row(model):
    with pytest.raises(CircuitsError, match="row 2: what is empty"):
        Task.from_template(model, pd.DataFrame([ROWS[0], ROWS[1] | {"what": None}, ROWS[2]]), **GAVE)


def test_cells_stay_text_and_a_list_is_a_set_of_answers(by_bytes):
    rows = [{"A": "{a}", "a": np.int64(12), "b": ["x", "y"]}, {"A": "{é", "a": 34.0, "b": ["z"]}]
    task = Task.from_template(by_bytes, rows, "{{{A}}}{a} the", "{b}")
    assert texts(task, "clean") == ["{{a}}12 the", "{{é}34 the"]
    assert task.named_spans[1] == {"A": (2, 3, 4), "a": (6, 7)} and task.token_texts[0]["answers"] == [" x", " y"]


def test_every_task_has_spans_from_its_tokens(model):
    pair = dict(clean="Mary the John gave A B John said to", corrupt="A the B gave C B Zoë said to")
    task = Task.from_prompts(model, [pair | dict(answer="Mary", wrong_answer="John")])
    expected = "other answer answer+1 wrong_answer wrong_answer+1 changed changed+1 wrong_answer2 wrong_answer2+1 END"
    assert named(task) == expected.split() == list(spans_of(task).names)


def test_end_goes_first_then_the_users_names_then_ours(model):
    pair = dict(clean="A B C B", corrupt="C C A B", answer="B", word_idxs={"last": -1, "first": 0, "END": 2})
    assert named(Task.from_prompts(model, [pair])) == ["other", "first", "answer", "{END}", "END"]


def test_an_id_is_not_found_inside_a_longer_one():
    task = Task([[0, 15, 5, 51, 7]], [[0, 15, 6, 51, 7]], [-1], [[5]])
    assert named(task) == ["other", "other", "answer", "answer+1", "END"]


def test_positions_take_spans_of_several_tokens(model):
    task = Task.from_template(model, ROWS, **GAVE)
    for span, by_row in (("what", [[3, 4], [4, 4], [3, 4], [4, 4]]), ("who+1", [[2], [3], [2], [3]]), ("END", [-1])):
        by_name, by_number = (circuits.ablate(model, task, "MLP0", positions=given) for given in (span, by_row))
        assert_allclose(by_name.per_example, by_number.per_example)
        assert abs(by_name.effect) > 1e-3


def test_a_span_is_one_column_of_a_sweep(model):
    task = Task.from_template(model, ROWS, **GAVE)
    sweep = circuits.patch_heads(model, task, site="mlp", direction="noise", positions=["who", "what"])
    assert "patched as a whole" in sweep.notes[0]
    for column, span in ((1, "who"), (3, "what")):
        assert_allclose(
            sweep.effects[0, column], circuits.ablate(model, task, "MLP0", positions=span).effect, atol=1e-5
        )


def test_a_span_that_a_row_lacks_is_refused(model):
    task = Task.from_template(model, [ROWS[0], ROWS[2] | {"whom": "C"}, ROWS[2]], "{who} gave {what} C to", "{whom}")
    with pytest.raises(CircuitsError, match="no position named 'whom'; its spans are who, what, other"):
        circuits.ablate(model, task, "MLP0", positions="whom")
    with pytest.raises(CircuitsError, match="row 1 has no position named 'answer2'"):
        circuits.ablate(model, task, "MLP0", positions="answer2")


def test_commands_take_a_template(cli, worded, tmp_path):
    pd.DataFrame(ROWS).to_csv(tmp_path / "rows.csv")
    template = "--clean", GAVE["clean"], "--answer", GAVE["answer"]
    found = cli.json("ablate", worded, tmp_path / "rows.csv", "MLP0", *template, "--positions", "what")
    model = circuits.load(worded)
    expected = circuits.ablate(model, Task.from_template(model, ROWS, **GAVE), "MLP0", positions="what")
    assert found["effect"] == pytest.approx(expected.effect)
    newline = cli.json("ablate", worded, tmp_path / "rows.csv", "MLP0", "--clean", r"{who}\n{what}", *template[2:])
    assert "\n" in newline["tokens"][0]["clean"]
    assert "--clean and --answer" in cli.error("patch", worded, tmp_path / "rows.csv")
    assert "both --clean and --answer" in cli.error("patch", worded, tmp_path / "rows.csv", *template[:2])
    assert "needs a file" in cli.error("discover", worded, *template)
