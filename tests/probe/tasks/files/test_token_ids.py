"""The forms in which token ids are read, in memory and in files."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from families import reading, tiny
from transformers import BatchEncoding

from circuits import CircuitsError, CircuitsWarning
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.tasks.files import texts
from circuits.probe.tasks.text import encode_documents, windows

ONE, TWO = [3, 4, 5, 6], [17, 8]
PADDED = {"input_ids": [ONE, [1, 1, *TWO]], "attention_mask": [[1, 1, 1, 1], [0, 0, 1, 1]]}
FRAME = pd.DataFrame(PADDED)
FILES = {
    "rows.jsonl": FRAME.to_json(orient="records", lines=True),
    "columns.json": json.dumps(PADDED),
    "pandas.json": FRAME.to_json(),
    "lists.json": json.dumps([ONE, TWO], indent=1),
    "lists.jsonl": f"{ONE}\n{TWO}\n",
    "only.jsonl": "\n".join(json.dumps({"sequence": ids}) for ids in (ONE, TWO)),
    "frame.csv": FRAME.to_csv(),
    "arrays.csv": FRAME.map(np.array).to_csv(index=False),
    "bare.csv": "3,4,5,6\r\n17,8,,\r\n",
}
PLAIN = ["3 4 5 6\n17 8", "\ufeff3, 4, 5, 6\r\n\r\n 17,8,\r\n", "3\t4\t5\t6\n17;8\n", f"{ONE}\ntensor({TWO})\n"]


@pytest.fixture(scope="module")
def bare(toy):
    return Vocabulary(Adapter(toy))


@pytest.fixture(scope="module")
def worded():
    return Vocabulary(Adapter(reading(tiny("gpt2"))))


def read(vocabulary, source, column=None):
    documents = encode_documents.whole_documents(vocabulary, texts.read_short(source, column))
    return [document.text or document.ids for document in documents]


def written(folder, name, content):
    (folder / name).write_bytes(content.encode())
    return folder / name


def test_one_document_in_memory(bare):
    tensor = torch.tensor(ONE)
    sequences = [ONE, tuple(ONE), range(3, 7), np.array(ONE, np.uint16), list(np.array(ONE)), tensor, list(tensor)]
    others = [tensor[None], pd.Series(ONE, index=[9, 8, 7, 6]), {"input_ids": ONE, "attention_mask": [1] * 4}]
    for source in (*sequences, *others, io.StringIO(str(ONE)), "3 4 5 6"):
        assert read(bare, source) == [ONE]


def test_several_documents_in_memory(bare, worded):
    for source in (
        [ONE, TWO],
        iter([np.array(ONE), torch.tensor(TWO)]),
        np.array([ONE, TWO], object),
        pd.Series([ONE, None, TWO]),
        PADDED,
        BatchEncoding(PADDED, tensor_type="pt"),
        FRAME,
        FRAME.map(np.array).to_dict("records"),
    ):
        assert read(worded, source) == [ONE, TWO]
    assert read(bare, np.array([ONE, ONE])) == [ONE, ONE]
    assert read(bare, [{"batch": row} for row in FRAME.to_dict("records")], "batch.input_ids") == [ONE, TWO]
    assert read(worded, ["A B", ONE, ["1984", "2001"]]) == ["A B", ONE, "1984", "2001"]


@pytest.mark.parametrize("name", FILES)
def test_files_of_ids_for_any_model(bare, worded, name, tmp_path):
    path = written(tmp_path, name, FILES[name])
    assert read(bare, path) == read(worded, path) == [ONE, TWO]


def test_parquet_and_files_of_one_document(worded, tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet")
    assert read(worded, tmp_path / "a.parquet") == [ONE, TWO]
    for document in (ONE, {"input_ids": ONE}, {"text": ONE}, {"tokens": ONE, "labels": ONE}):
        assert read(worded, written(tmp_path, "a.json", json.dumps(document))) == [ONE]


@pytest.mark.parametrize("content", PLAIN)
def test_a_plain_file_has_a_document_on_each_line(bare, content, tmp_path):
    assert read(bare, written(tmp_path, "ids.txt", content)) == [ONE, TWO]


def test_numbers_stay_text_for_a_tokenizer(worded, tmp_path):
    with pytest.warns(CircuitsWarning, match="only numbers is read as text"):
        assert read(worded, written(tmp_path, "a.txt", "1 2 3 4 5 6 7 8")) == ["1 2 3 4 5 6 7 8"]
    assert read(worded, written(tmp_path, "a.csv", 'text\n"[1, 2]"')) == ["[1, 2]"]
    assert read(worded, pd.DataFrame({"text": [1984, ["1", "2"]]})) == ["1984", "1\n2"]


def test_a_row_with_text_and_ids_suits_both_kinds_of_model(bare, worded):
    rows = FRAME.assign(text=["A B" * 30_000, "C"])
    assert read(bare, rows) == read(worded, rows, "input_ids") == [ONE, TWO]
    assert read(worded, rows) == rows["text"].tolist()


def test_other_numbers_in_a_folder_are_no_ids(worded, tmp_path):
    for name, content in {"a.json": "[1, 2]", "b.csv": "1,2\n3,4", "c.jsonl": FILES["rows.jsonl"]}.items():
        written(tmp_path, name, content)
    assert read(worded, tmp_path) == [ONE, TWO]


def test_long_input_is_streamed_or_refused(bare, tmp_path):
    ids = np.random.default_rng(0).integers(40, size=60_000).tolist()
    for source in (ids, written(tmp_path, "ids.txt", " ".join(map(str, ids)))):
        found = windows.split_into_windows(bare, texts.pieces(source), context=10**6)
        assert (found.ids.tolist(), len(found)) == (ids, 1)
    endless = np.broadcast_to(np.int8(3), 10**12)
    assert windows.split_into_windows(bare, texts.pieces(endless), 8, max_tokens=20).text_tokens == 20
    for source in (range(10**12), [{"input_ids": range(10**12)}]):
        with pytest.raises(CircuitsError, match=",000,000 token ids"):
            texts.read_short(source)


@pytest.mark.parametrize(
    "source, message",
    [
        ([1, 9999], r"must be from 0 to \d+, and text holds 9999"),
        ([ONE, [1, -100]], "text 2 holds -100"),
        ([1, 2.0], "whole numbers, and text holds 2.0"),
        (torch.ones(2, 3), "whole numbers, and text 1 holds 1.0"),
        (np.array([True, False]), "holds True"),
        ([1, True], "holds True"),
        ([1, "2"], "holds '2'"),
        ([1, None], "holds None"),
        (pd.DataFrame({"input_ids": [[1.0, 2.0]]}), "row 1 .* holds '1.0'"),
        (np.ones((2, 2, 2), int), r"shape \[pos\] or \[document, pos\], not \[2, 2, 2\]"),
        (np.array([], int), "empty"),
        (torch.tensor(3), "not text or a list of token ids"),
        ({"input_ids": ONE, "attention_mask": [1, 1]}, "4 ids, and its attention_mask must have a 0 or a 1 for each"),
        ({"input_ids": np.array([ONE, ONE]), "attention_mask": np.ones((1, 4))}, "must have as many"),
        ("Some words", "toy has no tokenizer, so it cannot read text. Give token ids"),
        ("1 2\n3 x", "text:2 holds 'x'"),
        ("1 2.5", "holds '2.5'"),
        ("1,002 3", "thousands separator"),
        ("1 002;3", "thousands separator"),
        ("[1 2\n 3 4]", r"holds '\[1'"),
        ("1\n2\n3\n", "one id on each line"),
    ],
)
def test_what_is_no_token_ids_gets_one_true_line(bare, source, message):
    with pytest.raises(CircuitsError, match=message):
        read(bare, source)


def test_files_that_would_be_misread_are_refused(bare, tmp_path):
    for index in (True, False):
        with pytest.raises(CircuitsError, match="may be the numbers of its columns"):
            read(bare, written(tmp_path, "a.csv", pd.DataFrame([ONE, ONE]).to_csv(index=index)))
    with pytest.raises(CircuitsError, match="a file of only whole numbers with no title"):
        read(bare, written(tmp_path, "a.csv", "3,4,5\n6,NaN,7"))
    np.save(tmp_path / "a.npy", ONE)
    with pytest.raises(CircuitsError, match="numpy.load"):
        read(bare, tmp_path / "a.npy")


def test_padding_without_a_mask_is_warned_of(worded):
    with pytest.warns(CircuitsWarning, match="padded with 0"):
        read(worded, [[*ONE, 0, 0, 0]])
