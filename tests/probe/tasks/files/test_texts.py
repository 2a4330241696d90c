import io
import json
import re
from pathlib import Path

import pandas as pd
import pytest
from families import byte_tokenizer, reading, tiny, tokenizer_of
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, pre_tokenizers

import circuits
from circuits import CircuitsError, CircuitsWarning
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.tasks.files import texts
from circuits.probe.tasks.text import windows

pytestmark = pytest.mark.usefixtures("no_trials")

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


@pytest.mark.parametrize("name", FILES)
def test_tables_as_they_are_saved(name, tmp_path):
    assert read(written(tmp_path, name, FILES[name])) == [ONE, TWO]


def test_a_typed_table_keeps_its_quotes_and_a_column_can_be_named(tmp_path):
    assert read(written(tmp_path, "a.tsv", 'review\ttext\n"Hi," she said\tx\n'), "Review") == ['"Hi," she said']


def test_a_typed_quote_is_kept_however_late_it_comes(tmp_path):
    path = written(tmp_path, "a.tsv", "id\ttext\n" + "1\tx\n" * 5000 + '2\t"Hi," she said\nID\tText\n')
    assert read(path)[-2:] == ["x", '"Hi," she said']


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", "review,code\nhello there,en\nbye,en"),
        ("a.csv", "code,description\nA1,Apple\nB2,Pear"),
        ("a.csv", "title,body\nA title,Some words"),
        ("a.jsonl", '{"prompt": "long prose", "spans": [{"text": "en"}]}\n' * 2),
        ("a.txt", '{"id": 1, "api_key": "sk-1", "review": "Very good"}\n' * 2),
    ],
)
def test_a_column_that_is_in_doubt_is_asked_for(name, content, tmp_path):
    with pytest.raises(CircuitsError, match="no single column of text.*--column"):
        read(written(tmp_path, name, content))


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
    left_out = texts.LeftOut()
    assert [piece.text for piece in texts.pieces(tmp_path, None, left_out)] == [ONE, TWO]
    assert (left_out.files, left_out.first_file_reason) == (1, "logo.png is not UTF-8 text: save it as UTF-8")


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
        ("a.jsonl", '{"text": ["x", 2]}', "type int, which is not text"),
        ("a.json", "[1,", "not valid JSON"),
    ],
)
def test_a_bad_file_gets_one_true_line(name, content, message, tmp_path):
    with pytest.raises(CircuitsError, match=message):
        read(written(tmp_path, name, content))


@pytest.fixture(scope="module", params=[False, True])
def vocabulary(request):
    return Vocabulary(Adapter(reading(tiny("gpt2", vocab_size=300), byte_tokenizer(request.param))))


@given(
    st.lists(st.sampled_from([" the", "the", " ", "\n", "é", " é", "東", "t"]), min_size=1, max_size=9),
    st.integers(1, 500),
)
def test_a_text_read_in_pieces_has_the_tokens_of_the_whole(vocabulary, words, size):
    text = "".join(words) * 150
    pieces = (texts.Piece("a", text[at : at + size], not at) for at in range(0, len(text), size))
    assert windows.split_into_windows(vocabulary, pieces, 10**6).ids.tolist() == vocabulary.encode(text)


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


def test_a_files_name_is_refused_and_a_short_text_labels_no_head(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = reading(circuits.handbuilt.induction_model(50, 64))
    written(Path(), "notes/book.txt", "A")
    for name in ("notes/book.txt", "notes", ["notes/book.txt"], "misspelt.txt"):
        with pytest.raises(CircuitsError, match="pass a pathlib.Path"):
            circuits.study_text(model, name, "L1H0")
    assert read(io.StringIO("notes/book.txt")) == ["notes/book.txt"] and read(["notes", "."]) == ["notes", "."]
    with pytest.warns(CircuitsWarning, match="too short"):
        short = circuits.score_heads(model, text=" A B C A B C")
    assert set(short["label"].flat) == {"other"} and short["induction"][1, 0] > 0.99 and "too short" in repr(short)
    distinct = " A B C Mary John gave to NA 007 Zoë the said" + "".join(f" w{index}" for index in range(9))
    with pytest.warns(CircuitsWarning, match="2 of its tokens have come before"):
        assert list(circuits.score_heads(model, text=distinct + " A B")["label"].flat) == ["previous_token", "broad"]
    assert circuits.score_heads(model, text=distinct * 2).heads("induction") == ("L1H0",)


def test_a_text_that_is_held_whole_has_a_limit_and_is_never_raw_records(tmp_path):
    with pytest.raises(CircuitsError, match="limit of 1,000,000 characters"):
        texts.read_short(written(tmp_path, "a.txt", "x" * (10**6 + 1)))
    with pytest.raises(CircuitsError, match="among 'a', 'b': call the one to read `text`"):
        texts.read_short_in_default_column(written(tmp_path, "a.csv", "a,b\n1,2"))


@pytest.mark.parametrize("run", ["0123456789" * 2000, "東京都" * 3000, "t" * 7001 + " the" * 2000])
@pytest.mark.parametrize("size", [997, 4096])
def test_a_run_without_spaces_has_the_tokens_of_the_whole(run, size):
    """This tokenizer takes characters three at a time from the start of a word, so a cut shifts all later tokens."""
    pattern = Regex(r" ?\S{1,3}")
    words = dict.fromkeys(word for start in range(3) for word in re.findall(r" ?\S{1,3}", run[start:]))
    tokenizer = tokenizer_of(["<s>", "<unk>", *words, *(set("0123456789東京都") - set(words))])
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split(pattern, "isolated")
    vocabulary = Vocabulary(Adapter(reading(tiny("gpt2"), tokenizer)))
    pieces = (texts.Piece("a", run[at : at + size], not at) for at in range(0, len(run), size))
    assert windows.split_into_windows(vocabulary, pieces, 10**6).ids.tolist() == vocabulary.encode(run)


def test_rows_that_give_no_text_are_counted_and_cost_no_others(worded, tmp_path):
    lines = [json.dumps({"text": " A B"}), json.dumps({"txt": " A C"}), '{"text": ', *[json.dumps({"text": " B"})] * 50]
    written(tmp_path, "texts/a.jsonl", "\n".join(lines))
    written(tmp_path, "texts/b.csv", 'id,text\n1,"A B\n' + "2,B C\n" * 5)
    with pytest.warns(CircuitsWarning, match="3 rows were left out. The first: row 2 of a.jsonl has no text"):
        study = circuits.study_text(worded, tmp_path / "texts", "L1H0", draws=0)
    assert (study.provenance["documents"], study.provenance["left_out"]) == (56, {"rows": 3, "files": 0})
    assert "3 rows were left out" in repr(study)


CHAT = [{"role": "user", "content": "A B"}, {"role": "assistant", "content": [{"type": "text", "text": "A B C"}]}]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        {"id": "a-1", "conversations": [{"from": "human", "value": "A B"}, {"from": "gpt", "value": "A B C"}]},
        {"text": ["A B", "A B C"], "id": 1},
    ],
)
def test_a_conversation_or_a_list_is_one_document(record, tmp_path):
    frame = pd.DataFrame([record] * 2)
    if "messages" not in record:  # A column of Parquet holds one type.
        frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for source in (frame, [record] * 2, *tmp_path.iterdir()):
        assert read(source) == ["A B\nA B C"] * 2
    assert read(written(tmp_path, "one.jsonl", json.dumps(record))) == ["A B\nA B C"]


@pytest.mark.parametrize("opening", ["[", '{"text": ', '{"a": ['])
@pytest.mark.parametrize("depth", [600, 100_000])
def test_deep_nesting_gets_one_line(opening, depth, tmp_path):
    closing = {"[": "]", '{"text": ': "}", '{"a": [': "]}"}[opening]
    with pytest.raises(CircuitsError):
        read(written(tmp_path, "a.json", opening * depth + '"A"' + closing * depth))
