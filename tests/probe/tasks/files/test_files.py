"""Files as circuit researchers keep them."""

import ast
import json
import re
import warnings

import pandas as pd
import pytest
from families import byte_tokenizer, reading, tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import circuits
from circuits import CircuitsError, CircuitsWarning, Task

CLEAN, CORRUPT = ["Zoë gave to", "A B said the"], ["John gave to", "B A said the"]
RIGHT, WRONG = [" Mary", " John"], [" John", " NA"]
IDS = {" Mary": 18, " John": 19, " NA": 22}


@pytest.fixture(scope="module")
def model(worded):
    return circuits.load(worded)


@pytest.fixture
def read(model, tmp_path):
    def from_text(text, **options):
        (tmp_path / "pairs").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Task.from_prompts(model, tmp_path / "pairs", **options)

    return from_text


def frame(*names, right=RIGHT, wrong=WRONG):
    return pd.DataFrame(dict(zip(names, (CLEAN, CORRUPT, right, wrong), strict=True)))


def by_id(*names):
    return frame(*names, right=[IDS[word] for word in RIGHT], wrong=[IDS[word] for word in WRONG])


def contents(task):
    return [ids.tolist() for ids in (task.clean, task.corrupt, task.positions, task.answers, task.wrong_answers)]


OURS = frame("clean", "corrupt", "answer", "wrong_answer")
LISTED = frame("clean", "corrupt", "answers", "wrong_answers", right=[[w] for w in RIGHT], wrong=[[w] for w in WRONG])
NESTED = [
    {"prompt": clean, "flip": {"prompt": corrupt}, "choices": [wrong, right]}
    for clean, corrupt, right, wrong in OURS.itertuples(index=False)
]


@pytest.mark.parametrize(
    "text, columns",
    [
        (by_id("clean", "corrupted", "correct_idx", "incorrect_idx").to_csv(), None),
        (by_id("clean", "corrupted", "clean_answer_idx", "corrupted_answer_idx").to_csv(sep=";"), None),
        (by_id("clean", "corrupt", "answer_id", "wrong_answer_id").astype({"answer_id": float}).to_csv(), None),
        (by_id("clean", "corrupted", "a", "b").to_csv(), {"answer_id": "A", "wrong_answer_id": "b"}),
        (json.dumps({"seq_labels": [], "prompts": LISTED.to_dict("records")}, indent=4), None),
        (json.dumps(LISTED.to_dict("records")), None),
        (LISTED.to_csv(), None),
        (
            frame("clean_prefix", "patch_prefix", "clean_answer", "patch_answer").to_json(orient="records", lines=True),
            None,
        ),
        (
            "\n".join(map(json.dumps, NESTED)),
            {"clean": "prompt", "corrupt": "flip.prompt", "answer": "choices.1", "wrong_answer": "choices.0"},
        ),
    ],
)
def test_each_layout_gives_the_same_task(read, model, text, columns):
    with warnings.catch_warnings(action="error"):
        task = read(text, columns=columns)
    assert contents(task) == contents(Task.from_prompts(model, OURS.to_dict("records")))
    assert task.answers.tolist() == [[18], [19]] and "answer ' Mary'" in repr(task)


@pytest.mark.parametrize("table", [OURS, LISTED, by_id("clean", "corrupted", "correct_idx", "incorrect_idx")])
def test_a_dataframe(model, table):
    with_a_gap = table.set_axis([7, 3]).reindex([7, 5, 3])
    assert contents(Task.from_prompts(model, with_a_gap)) == contents(Task.from_prompts(model, OURS.to_dict("records")))


@pytest.mark.parametrize(
    "ours, cell",
    [
        ("answer_id", "[18, 19]"),
        ("answer_id", "[18 19]"),
        ("answer_id", "tensor([18, 19, 18])"),
        ("answer_id", "[np.int64(18), np.int64(19)]"),
        ("answer", "['Mary', 'John']"),
        ("answer", '[" Mary", " John"]'),
        ("answer", "['Mary' 'John']"),
    ],
)
def test_a_cell_can_hold_a_set(read, ours, cell):
    table = pd.DataFrame({"clean": ["A B"], "corrupted": ["B A"], "kinds": [cell]})
    assert read(table.to_csv(), columns={ours: "kinds"}).token_texts[0]["answers"] == [" Mary", " John"]


def test_one_column_can_serve_twice(read):
    task = read("one_prefix,good\nA B,C\n", columns={"clean": "one_prefix", "corrupt": "one_prefix", "answer": "good"})
    assert task.clean.tolist() == task.corrupt.tolist()


@pytest.mark.parametrize(
    "text, columns, message",
    [
        (",clean,corrupted,correct_idx\n0,A,B,32", None, r"correct_idx .* may be .* a year.*columns=\{"),
        (
            "My pairs\nsentence_good,sentence_bad,country_idx\nA,B,3",
            None,
            "columns are 'sentence_good', 'sentence_bad', 'country_idx'.* "
            "--column clean=sentence_good --column corrupt=sentence_bad --column answer_id=country_idx",
        ),
        ('{"prompt": "A", "target": "B"}', None, "columns are 'prompt', 'target'"),
        ("clean,corrupt,answer\nA,B,C", {"answer": "capital"}, "no column 'capital'; it has 'clean'"),
        ("clean,corrupt,answer\nA,B,C", {"capital": "answer"}, "'capital' is none of ours"),
        ("clean,corrupt,answer_id\nA,B,96", None, "row 2: the id 96 is outside the vocabulary"),
        ('clean,corrupt,answer_id\nA,B,"5,035"', None, "'5,035' may have a thousands separator"),
        ("clean;corrupt;answer_id\nA;B;5 035", None, "thousands separator"),
        ("clean;corrupt;answer_id\nA;B;5.000", None, "thousands separator"),
        ('// mine\n{"prompts": [{"clean": "A", "corrupt": "B", "answers": ["C"]}]}', None, "not valid JSON"),
        (" \n", None, "is empty"),
        ("clean,corrupt,answer_id\nA,B,Mary", None, "whole numbers .* not 'Mary'"),
        ("clean,corrupt,answer_id\nA,B," + "9" * 5000, None, "up to 9 digits"),
        ('{"clean": "A", "corrupt": "B", "answer_id": ' + "9" * 5000 + "}", None, "up to 9 digits"),
        ('{"clean": "A\\ud800", "corrupt": "B", "answer": "C"}', None, "lone surrogate"),
        ("_" * 10_000 + "\nA,B,C", None, "no header row"),
        ("clean,corrupt,answer\n" + "A,B,C\n" * 3_000_000, None, "more pairs than the limit of 100,000"),
        (f"clean,corrupt,answer\nA{' B' * 2_000_000},B,C", None, "longer than the limit of 1,000,000"),
        (
            "clean,corrupt,answer\n" + "A B,B,C\nA,,C\n" * 10_000,
            None,
            r"20,000 of 20,000 .*10,000: corrupt is empty; "
            r"10,000: clean and corrupt differ in length.*row 2: clean has 3",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_is_short_and_true(read, text, columns, message):
    with pytest.raises(CircuitsError, match=message) as caught:
        read(text, columns=columns)
    assert len(str(caught.value)) < 800


def test_a_column_that_looks_like_an_answer_is_mentioned(read):
    with pytest.warns(CircuitsWarning, match="not used.*'label'"):
        assert "'label'" in repr(read("clean,corrupt,answer,label,template\nA,B,C,1,x"))
    with pytest.warns(CircuitsWarning, match="not used.*'wrong_answer'"):
        assert read(OURS.to_csv(), columns={"wrong_answer": None}).wrong_answers is None


def test_bad_rows_can_be_skipped(read, cli, worded, tmp_path):
    text = "clean,corrupt,capital\nA B,B,C\nA,B,C\nA,,C\nB,A,Mary"
    with pytest.warns(CircuitsWarning, match="2 of 4 pairs were skipped. row 2: clean has 3.*row 4: corrupt is empty"):
        assert read(text, columns={"answer": "capital"}, skip_bad=True).rows == (3, 5)
    found = cli.json("patch", worded, tmp_path / "pairs", "--column", "answer=capital", "--skip-bad")
    assert found["rows"] == [3, 5] and "were skipped" in found["notes"][0]
    assert "--skip-bad" in cli.error("patch", worded, tmp_path / "pairs", "--column", "answer=capital")
    assert "OURS=THEIRS" in cli.error("patch", worded, tmp_path / "pairs", "--column", "capital")
    with pytest.raises(CircuitsError, match="1 of 1 pairs cannot"):
        read("clean,corrupt,answer\nA B,B,C", skip_bad=True)


def test_named_positions_count_without_the_bos(model):
    task = Task.from_prompts(model, {"prompts": LISTED.to_dict("records"), "word_idxs": {"first": 0, "verb": 1}})
    with warnings.catch_warnings(action="ignore"):
        named, numbered = (circuits.ablate(model, task, "MLP0", positions=at) for at in (["first", -1], [1, -1]))
    assert (named.per_example == numbered.per_example).all() and named.per_example.all()


def test_chat_messages_go_through_the_template(worded):
    model, ask = circuits.load(worded), lambda name: [{"role": "user", "content": f" {name} gave"}]
    rows = [{"clean": ask("Mary"), "corrupt": ask("John"), "answer": "A"}]
    with pytest.raises(CircuitsError, match="no chat template"):
        Task.from_prompts(model, rows)
    model.tokenizer.chat_template = (
        "{% for m in messages %}C{{ m.content }}{% endfor %}{{ ' said\\n' if add_generation_prompt }}"
    )
    for given_as in (rows, pd.DataFrame(rows).map(lambda cell: cell if cell == "A" else json.dumps(cell))):
        (spelled,) = Task.from_prompts(model, given_as).token_texts
        assert (spelled["clean"], spelled["answer"]) == (["C", " Mary", " gave", " said", "\n"], ["A"])


SEEDS = [
    OURS.to_csv(),
    LISTED.to_csv(sep="\t"),
    by_id("clean", "corrupted", "correct_idx", "incorrect_idx").to_csv(),
    json.dumps({"prompts": LISTED.to_dict("records"), "word_idxs": {"a": 1}}, indent=1),
    OURS.to_json(orient="records", lines=True),
]
PIECES = st.sampled_from([*'",[]{}:\n\r\t\\ -0', "null", "1e999", "\\ud800", "role", "[[", "é", "\x00"]).map(str.encode)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["A", "B C", "", " ", "[1]", "['A']"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content", "a"]), inner),
    max_leaves=4,
)
KEYS = st.sampled_from(["clean", "corrupt", "answer", "wrong_answer", "answer_id", "word_idxs", "prompts"])


@st.composite
def damaged(draw):
    content = draw(st.sampled_from(SEEDS)).encode()
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(content)))
        content = content[:at] + draw(PIECES | st.binary(max_size=2)) + content[at + draw(st.integers(0, 6)) :]
    return content


def odd_records(changes):
    return json.dumps([{"clean": "A", "corrupt": "B", "answer": "C"} | change for change in changes]).encode()


@settings(max_examples=400)
@given(
    st.binary(max_size=60) | damaged() | st.lists(st.dictionaries(KEYS, VALUES), max_size=3).map(odd_records),
    st.booleans(),
)
def test_any_bytes_give_a_task_or_one_short_error(model, tmp_path_factory, content, skip_bad):
    path = tmp_path_factory.getbasetemp() / "fuzzed"
    path.write_bytes(content)
    try:
        with warnings.catch_warnings(action="ignore"):
            task = Task.from_prompts(model, path, skip_bad=skip_bad)
    except CircuitsError as error:
        assert len(str(error).encode(errors="strict")) < 1200 and "\n" not in str(error)
    else:
        assert len(task) == len(task.rows) > 0 and repr(task)


def advice(message):
    """The mappings that an error offers."""
    return [ast.literal_eval(text) for text in re.findall(r"columns=(\{.*?\})", message)]


@pytest.mark.parametrize("saved", [json.dumps, lambda rows: pd.DataFrame(rows).to_csv()])
def test_two_answers_in_every_row_are_asked_about_and_either_advice_works(read, saved):
    text = saved([{"clean": "A B", "corrupt": "B A", "answers": [" Mary", " John"]}] * 2)
    with pytest.raises(CircuitsError, match="every row has two answers") as caught:
        read(text)
    as_pair, as_set = (read(text, columns=columns).token_texts[0] for columns in advice(str(caught.value)))
    assert (as_pair["answer"], as_pair["wrong_answer"]) == ([" Mary"], [" John"])
    assert as_set["answers"] == [" Mary", " John"]


@pytest.mark.parametrize("name", ["incorrect", "counterfactual_answer", "Target False", "flip.wrong"])
def test_a_column_like_a_wrong_answer_is_asked_about_whatever_else_is_mapped(read, name):
    text, mapped = f"prompt,corrupt,answer,{name}\nA B,B A,Mary,John", {"clean": "prompt"}
    with pytest.raises(CircuitsError, match="may hold wrong answers") as caught:
        read(text, columns=mapped)
    with warnings.catch_warnings(action="ignore"):
        taken, left = (read(text, columns=mapped | columns) for columns in advice(str(caught.value)))
    assert taken.wrong_answers.tolist() == [[19]] and left.wrong_answers is None


@pytest.mark.parametrize(
    "more, offered",
    [
        ({"idx": [0, 1]}, {"answer": "NAME"}),
        ({"answer_idx": [1, 0], "choices": [["A", "B"]] * 2}, {"answer": "NAME"}),
        ({"answerKey": ["B", "A"]}, {"answer": "NAME"}),
        ({"target": [{"str": "Mary", "id": "Q1"}] * 2}, {"answer": "NAME"}),
        ({"label": [1, 0], "target": ["Mary", "John"]}, {"answer": "target"}),
        ({"target_new": ["Mary"] * 2, "target_true": ["John"] * 2}, {"answer": "NAME"}),
        ({"country_idx": [88, 30]}, {"answer_id": "country_idx"}),
    ],
)
def test_only_a_column_that_holds_answers_is_offered(read, more, offered):
    with pytest.raises(CircuitsError) as caught:
        read(pd.DataFrame({"clean": CLEAN, "corrupt": CORRUPT, **more}).to_json(orient="records"))
    assert advice(str(caught.value)) == [offered]


@pytest.mark.parametrize("skip_bad", [False, True])
def test_another_tokenizers_ids_are_never_skipped(read, skip_bad):
    with pytest.raises(CircuitsError, match="row 3.* another tokenizer's") as caught:
        read("clean,corrupt,answer_id\nA,B,5\nA,C,5335", skip_bad=skip_bad)
    assert "skip" not in str(caught.value)


@pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
@pytest.mark.parametrize("after_clean, after_corrupt", [(" ", ""), ("", " "), ("  ", "\t")])
def test_a_stray_space_after_one_prompt_changes_nothing(after_clean, after_corrupt):
    model = reading(tiny("gpt2", vocab_size=300), byte_tokenizer())

    def answer(clean, corrupt):
        return Task.from_prompts(model, [dict(clean=clean, corrupt=corrupt, answer="33")]).token_texts[0]["answer"]

    assert answer("in 17" + after_clean, "in 18" + after_corrupt) == answer("in 17", "in 18") == ["3", "3"]
    assert answer("in 17 ", "in 18 ") == [" ", "3", "3"]
