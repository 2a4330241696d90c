"""Where a file's name or a cell's type does not say what it holds."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from circuits import CircuitsError
from circuits.probe.tasks.files import cells, prompt_pairs, texts, word_pairs

CHAT = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]


def documents(tmp_path, name, content, column=None):
    (tmp_path / name).write_text(content)
    return [document.text for document in texts.read_short(tmp_path / name, column).documents]


@pytest.mark.parametrize("name", ["rows.txt", "rows.tab", "rows.csv.bak", "rows"])
@pytest.mark.parametrize(
    "content",
    [
        "id\tapi key\treview text\n1\tSECRET\ta b\n",
        "id,api_key,review_text\r\n1,SECRET,a b\r\n",
        '[{"api_key": "SECRET", "review text": "a b"}]',
    ],
)
def test_a_table_under_any_name_is_never_studied_raw(tmp_path, name, content):
    assert documents(tmp_path, name, content, "review text") == ["a b"]
    for column in (None, "mistyped"):
        with pytest.raises(CircuitsError, match="has no single column"):
            documents(tmp_path, name, content, column)
    with pytest.raises(CircuitsError, match="has no single column"):
        texts.read_short(io.StringIO(content))


@pytest.mark.parametrize(
    "content",
    [
        "Text, context\n\nAn essay, on words, and more.\nIt ends.\n",
        "| id | text |\n| --- | --- |\n| 1 | hi |\n\nProse.\n",
        "Hello, world\nGoodbye, world\n",
        " " * 70_000 + "late",
    ],
    ids=["title", "markdown", "verse", "spaces"],
)
def test_prose_is_read_whole(tmp_path, content):
    assert documents(tmp_path, "essay.md", content) == [content]


@pytest.mark.parametrize(
    "value",
    [
        CHAT,
        {"messages": [{"role": turn["role"], "text": turn["content"]} for turn in CHAT]},
        [{"messages": CHAT}],
    ],
)
def test_a_file_of_one_conversation_is_one_document(tmp_path, value):
    assert documents(tmp_path, "chat.json", json.dumps(value)) == ["a b\nc"]


def test_a_turn_may_have_no_words(tmp_path):
    line = json.dumps({"messages": [CHAT[0], {"role": "assistant", "tool_calls": []}, CHAT[1]]})
    assert documents(tmp_path, "chats.jsonl", f"{line}\n{line}") == ["a b\n\nc"] * 2


@pytest.mark.parametrize("cell", [np.array(CHAT), [["a b"], ["c"]], ["a b", None, "c"]])
def test_a_list_that_pandas_wrote_is_not_read_as_its_repr(tmp_path, cell):
    assert documents(tmp_path, "rows.csv", pd.DataFrame({"text": [cell]}).to_csv()) == ["a b\nc"]


def test_a_string_in_json_stays_as_it_is_and_tuples_and_sets_are_lists(tmp_path):
    assert documents(tmp_path, "rows.jsonl", json.dumps({"text": "['a', 'b']"})) == ["['a', 'b']"]
    assert cells.parse_literal("(' a', ' b')") == cells.parse_literal("{' b', ' a'}") == [" a", " b"]


def test_a_tasks_rows_are_found_beside_another_list():
    content = {"authors": [{"name": "lab"}], "prompts": [{"clean": "a", "corrupt": "b", "answer": "c"}]}
    assert [row.clean for row in prompt_pairs.read(io.StringIO(json.dumps(content)), None).rows] == ["a"]


def test_a_dictionary_of_words_may_hold_the_words_of_a_header():
    words = {"English": "anglais", "German": "allemand", "word": "mot", "translation": "traduction"}
    assert word_pairs.read(words) == word_pairs.read(io.StringIO(json.dumps(words))) == list(words.items())
    assert word_pairs.read(io.StringIO("zero,nil\none,1"))[0] == ("zero", "nil")
