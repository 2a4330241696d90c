import json

import pytest
from numpy.testing import assert_allclose

import circuits
from circuits import CircuitsError, Task
from circuits.probe.model.bridge.adapter import Adapter

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
HEADER = ["clean", "corrupt", "answer", "wrong_answer"]
ROWS = [["Zoë gave to", "John gave to", "Mary", "NA"], ["A B C said to, the", "A C B said to, the", "007", "John"]]
CSV = "clean,corrupt,answer,wrong_answer\nZoë gave to,John gave to,Mary,NA\n"
CSV += '"A B C said to, the","A C B said to, the",007,John\n'
TSV = "\n".join("\t".join(row) for row in [HEADER, *ROWS])
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


@pytest.fixture(scope="module")
def model(worded):
    return circuits.load(worded)


def from_text(model, tmp_path, text, **options):
    (tmp_path / "pairs.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Task.from_prompts(model, tmp_path / "pairs.txt", **options)


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        TSV,
        TSV.replace("\t", ";"),
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        "My prompts\n\nsep=,\n" + CSV.replace("\n", "\n,,,\n\n"),
        CSV.replace("clean,corrupt,answer,wrong_answer", "Clean , CORRUPT,Answer,Wrong Answer"),
        TSV.replace("\t", " \t "),
        "\n".join(f"note\t{line}\t" for line in TSV.splitlines()),
        "\n\n".join(map(json.dumps, RECORDS)),
    ],
)
def test_files_as_people_save_them(model, tmp_path, text):
    task = from_text(model, tmp_path, text)
    assert [model.tokenizer.decode(ids) for ids in (*task.answers, *task.wrong_answers)] == [
        " Mary",
        " 007",
        " NA",
        " John",
    ]
    assert task.positions.tolist() == [[3], [6]]
    assert task.clean.tolist() == Task.from_prompts(model, RECORDS).clean.tolist()


def test_verbatim_adds_no_space(model):
    assert Task.from_prompts(model, RECORDS, verbatim=True).token_texts[0]["answer"] == ["Mary"]


def test_doubtful_readings_warn(model):
    with pytest.warns(circuits.CircuitsWarning, match="invisible character"):
        Task.from_prompts(model, [dict(clean="A\xa0B", corrupt="B\xa0B", answer="C")])
    with pytest.warns(circuits.CircuitsWarning, match="differ in length"):
        circuits.patch_heads(model, Task.from_prompts(model, RECORDS), site="resid")


def test_quotes_in_a_typed_tsv_are_text(model, tmp_path):
    task = from_text(model, tmp_path, 'clean\tcorrupt\tanswer\n"Mary" said\tJohn said\tA\n')
    assert task.token_texts[0]["clean"] == ["<s>", '"Mary"', " said"]


def test_a_prompt_gives_the_same_effects_alone_and_among_longer_ones(model):
    alone, among = (circuits.patch_heads(model, Task.from_prompts(model, rows)) for rows in (RECORDS[:1], RECORDS))
    assert_allclose(alone.per_example[..., 0], among.per_example[..., 0], atol=1e-4)


def test_every_bad_row_is_named_before_the_model_runs(model, tmp_path, monkeypatch):
    monkeypatch.delattr(Adapter, "run")
    text = f"title\nclean,corrupt,answer\nA{' B' * 16},A{' B' * 15},C\nA,B,C\nA,B,\nA,,C\nA,B,C,D\n"
    with pytest.raises(CircuitsError) as caught:
        from_text(model, tmp_path, text)
    message = str(caught.value)
    for part in (
        "4 of 5",
        "row 3: clean has 18 tokens and corrupt 17",
        "row 5: answer is empty",
        "row 6: corrupt is empty",
        "row 7: more cells",
    ):
        assert part in message
    assert "row 4" not in message


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "no header row"),
        ("prompt,answer\nA,B", "no header row"),
        ("clean,corrupt,answer\n", "no pairs"),
        ("clean,corrupt,answer,wrong\nA,B,C,A", "call it wrong_answer"),
        ("clean,corrupt,answer,Answer\nA,B,C,A", "named twice"),
        ('clean,corrupt,answer\n"A,B,C\nA,B,C', "row 2: a stray quotation mark"),
        ("my prompt,corrupt,answer\nA,B,C", "--column 'clean=my prompt'"),
        (CSV.replace(",NA", ","), "row 2: wrong_answer is empty"),
        (CSV.replace(",NA", ",Mary"), "are the same"),
        (CSV.encode("cp1252"), "save it as UTF-8"),
        (CSV.encode("utf-16"), "save it as UTF-8"),
        (
            '{"clean": "A", "corrupt": "B", "answer": true}\n{"clean"',
            "row 1: answer must be text; row 2: not valid JSON",
        ),
        ('{"clean": "A", "corrupt": "B", "answer": "C", "distractor": "A"}', "call it wrong_answer"),
        ("# My pairs\n" + json.dumps(RECORDS[0]), "row 1: not valid JSON"),
        (json.dumps(RECORDS, indent=1)[:-5], "not valid JSON: .* line"),
    ],
)
def test_bad_files(model, tmp_path, text, message):
    with pytest.raises(CircuitsError, match=message):
        from_text(model, tmp_path, text)


def test_a_huge_file_is_refused(model, tmp_path):
    with pytest.raises(CircuitsError, match="limit of 20 MB"):
        from_text(model, tmp_path, CSV + "x" * 20_000_000)


def test_a_model_without_a_tokenizer_says_so(toy):
    with pytest.raises(CircuitsError, match=r"^toy has no tokenizer"):
        Task.from_prompts(toy, RECORDS)
