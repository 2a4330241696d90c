import io
import json
from pathlib import Path

import pandas as pd
import pytest
from families import byte_tokenizer, reading, tiny
from hypothesis import given
from hypothesis import strategies as st

import circuits
from circuits import CircuitsError, CircuitsWarning
from circuits.probe.model.vocabulary import Vocabulary
from circuits.probe.model.wiring import Wiring
from circuits.probe.tasks import texts, windows

ONE, TWO = '"Hi," she said; so\nthey left.', "Zoë, NA"
QUOTED = '"""Hi,"" she said; so\nthey left."'
FILES = {
    "plain.csv": f'id,text\n1,{QUOTED}\n2,"{TWO}"\n',
    "saved.CSV": f"\ufeffText;\r\n\r\n Text ;Id\r\n{QUOTED};1\r\n;\r\n{TWO};2".replace("so\n", "so\r\n"),
    "joined.tsv": f"id\tcontent\n1\t{QUOTED}\nid\tcontent\n2\t{TWO}\n3\n",
    "single.csv": f"text\n{QUOTED}\n\n{TWO}\n",
    "rows.jsonl": "\n".join(json.dumps({"TEXT": one, "code": 1}) for one in (ONE, None, TWO)) + "\n\n",
    "rows.json": "\n".join(map(json.dumps, (ONE, TWO))),
    "sparse.jsonl": "\n".join(map(json.dumps, ({"text": ONE}, {"id": 2}, {"text": TWO}))),
    "pandas.json": pd.DataFrame({"id": [1, 2], "text": [ONE, TWO]}).to_json(),
    "described.csv": f'Source,Wikipedia\nid,text\n1,{QUOTED}\n2,"{TWO}"\n',
    "titled.csv": f'Reviews, as collected\nid,body\n1,{QUOTED}\n2,"{TWO}"\n',
    "list.json": json.dumps([{"text": ONE}, TWO], indent=1),
    "nested.json": json.dumps({"version": 1, "data": [{"body": ONE}, {"body": TWO}]}),
}


def read(source, column=None):
    return [piece.text for piece in texts.pieces(source, column)]


def written(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.filterwarnings("ignore:.*no column named text")
@pytest.mark.parametrize("name", FILES)
def test_tables_as_they_are_saved(name, tmp_path):
    assert read(written(tmp_path, name, FILES[name])) == [ONE, TWO]


def test_a_typed_table_keeps_its_quotes_and_a_column_can_be_named(tmp_path):
    assert read(written(tmp_path, "a.tsv", 'review\ttext\n"Hi," she said\tx\n'), "Review") == ['"Hi," she said']


def test_a_typed_quote_is_kept_however_late_it_comes(tmp_path):
    path = written(tmp_path, "a.tsv", "id\ttext\n" + "1\tx\n" * 5000 + '2\t"Hi," she said\nID\tText\n')
    assert read(path)[-2:] == ["x", '"Hi," she said']


@pytest.mark.parametrize(
    "name, content, taken",
    [
        ("a.csv", "review,code\nhello there,en\nbye,en", "'code'"),
        ("a.jsonl", '{"prompt": "long prose", "spans": [{"text": "en"}]}\n' * 2, "'spans'"),
    ],
)
def test_a_column_that_was_guessed_is_named_once(name, content, taken, tmp_path):
    with pytest.warns(CircuitsWarning, match=f"taken from {taken}") as caught:
        assert read(written(tmp_path, name, content)) == ["en", "en"]
    assert len(caught) == 1


def test_an_open_file_is_read_as_its_path_is(tmp_path):
    with open(written(tmp_path, "a.txt", "\ufeff" + TWO), encoding="utf-8") as file:
        assert read(file) == [TWO]
    path = written(tmp_path, "b/b.txt", TWO.encode("latin-1"))
    with open(path, encoding="utf-8") as file:
        for source in (file, path.parent):
            with pytest.raises(CircuitsError, match="b.txt is not UTF-8"):
                read(source)


def test_what_a_notebook_has():
    frame = pd.DataFrame({"id": [1, 2, 3], "Text": [ONE, None, TWO]})
    for source in (
        frame,
        frame["Text"],
        frame["Text"].astype("string"),
        iter(frame.to_dict("records")),
        {"text": [ONE, TWO]},
        (ONE, " ", TWO),
    ):
        assert read(source) == [ONE, TWO]
    assert read(io.StringIO(ONE)) == [ONE]


def test_a_folder_is_its_text_files_in_order(tmp_path):
    for name, content in {
        "b/c.py": TWO,
        "a.txt": ONE,
        "b/__init__.py": "",
        ".git/HEAD": "x",
        "logo.png": b"\x89",
    }.items():
        written(tmp_path, name, content)
    with pytest.warns(CircuitsWarning, match="1 file in .*logo.png is not UTF-8"):
        assert read(tmp_path) == [ONE, TWO]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", "", "a.txt is empty"),
        ("a.csv", " \n", "a.csv holds no text"),
        ("a.txt", b"\x00\x01", "not UTF-8 text"),
        ("a.jsonl", '{"text": "é"}'.encode("latin-1"), "not UTF-8 text"),
        ("a.csv", "Title\nid,review\n1,x", "no single column of text, among 'id', 'review'"),
        ("a.csv", "id,review,type\n1,Great film,code\n2,Bad,prose", "among 'id', 'review', 'type'"),
        ("a.csv", "Review Text;Type\nGreat film;text\nBad;story", "among 'Review Text', 'Type'"),
        ("a.csv", "body,code\nx,y", "no single column"),
        ("a.csv", "id,text\n1,so, then", "row 2 .* more cells"),
        ("a.csv", 'id,text\n1,"so" then', "row 2 .* stray quotation"),
        ("a.jsonl", '{"text": "x"}\n{"text": ', "line 2 .* not valid JSON"),
        ("a.jsonl", '{"text": [1, 2]}', "type int, which is not text"),
        ("a.json", "[1,", "not valid JSON"),
    ],
)
def test_a_bad_file_gets_one_true_line(name, content, message, tmp_path):
    with pytest.raises(CircuitsError, match=message):
        read(written(tmp_path, name, content))


@pytest.fixture(scope="module", params=[False, True])
def vocabulary(request):
    return Vocabulary(Wiring(reading(tiny("gpt2", vocab_size=300), byte_tokenizer(request.param))))


@given(
    st.lists(st.sampled_from([" the", "the", " ", "\n", "é", " é", "東", "t"]), min_size=1, max_size=9),
    st.integers(1, 500),
)
def test_a_text_read_in_pieces_has_the_tokens_of_the_whole(vocabulary, words, size):
    text = "".join(words) * 150
    pieces = (texts.Piece("a", text[at : at + size], not at) for at in range(0, len(text), size))
    assert windows.cut(vocabulary, pieces, 10**6).ids.tolist() == vocabulary.encode(text)


@pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
def test_a_path_is_a_file_wherever_text_is_taken(worded, tmp_path):
    model, text = circuits.load(worded), "A" + " B C" * 20
    path, logits = written(tmp_path, "book.txt", text), []
    for analysis in (
        lambda own: circuits.score_heads(model, text=own),
        lambda own: circuits.attention(model, "L0H0", own),
        lambda own: circuits.in_context_score(model, own, heads="L1H0", early=5, late=20),
        lambda own: circuits.report(model, text=own, n_sequences=4),
    ):
        assert analysis(path).to_dict() == analysis(text).to_dict()
    for own in (path, text):
        with circuits.ablated(model, "L1H0", "mean", reference=own):
            logits.append(model("A B").tolist())
    assert logits[0] == logits[1]


def test_a_files_name_is_text_and_a_short_text_labels_no_head(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = reading(circuits.handbuilt.induction_model(50, 64))
    written(Path(), "notes/book.txt", "A")
    with pytest.warns(CircuitsWarning) as caught:
        circuits.attention(model, "L0H0", "notes/book.txt")
        short = circuits.score_heads(model, text=" A B C A B C")
    assert "pass a pathlib.Path" in str(caught[0].message) and "too short" in str(caught[1].message)
    assert set(short["label"].flat) == {"other"} and short["induction"][1, 0] > 0.99 and "too short" in repr(short)
    distinct = " A B C Mary John gave to NA 007 Zoë the said" + "".join(f" w{index}" for index in range(9))
    with pytest.warns(CircuitsWarning, match="2 of its tokens have come before"):
        assert list(circuits.score_heads(model, text=distinct + " A B")["label"].flat) == ["previous_token", "broad"]
    assert circuits.score_heads(model, text=distinct * 2).heads("induction") == ("L1H0",)


def test_a_text_that_is_held_whole_has_a_limit_and_any_name(tmp_path):
    with pytest.raises(CircuitsError, match="limit of 1,000,000 characters"):
        texts.documents(written(tmp_path, "a.txt", "x" * (10**6 + 1)))
    with pytest.warns(CircuitsWarning, match="all of it is read as text"):
        assert texts.documents(written(tmp_path, "a.csv", "a,b\n1,2")) == ["a,b\n1,2"]
