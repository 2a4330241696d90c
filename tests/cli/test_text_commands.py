import pandas as pd
import pytest

import circuits

pytestmark = pytest.mark.usefixtures("loaded_once", "no_trials")

TEXT = "A" + " B C the" * 20


def test_text(cli, worded, worded_model, tmp_path):
    (book := tmp_path / "book.txt").write_text(TEXT)
    (rows := tmp_path / "rows.csv").write_text(f"id;review\n1;{TEXT}")
    options = ("--heads", "L1H0, L1H1", "--heads", "2.0", "--context", 32, "--column", "review")
    found = cli.json("text", worded, book, rows, *options, "--csv", tmp_path / "t.csv", "--plot", tmp_path / "t.html")
    expected = circuits.study_text(worded_model, [TEXT] * 2, ["L1H0", "L1H1", "L2H0"], context=32)
    assert found["kinds"] == expected.to_dict()["kinds"] and found["passages"][0]["document"] == str(book)
    assert list(pd.read_csv(tmp_path / "t.csv")["effect"]) == pytest.approx(
        list(expected.to_frame()["effect"]), abs=1e-6
    )
    shown = cli.text("text", worded, book, *options)
    assert all(words in shown for words in ("61 tokens, in 2 windows", "tokens back", "where they hurt most"))
    assert "nan" not in shown and "nan" not in cli.text("text", worded, book)


def test_the_report_takes_a_column(cli, worded, worded_model, tmp_path):
    (rows := tmp_path / "rows.csv").write_text(f"id;my review\n1;{TEXT}")
    arguments = ("report", worded, "-o", tmp_path / "r.html", "--sequences", 4, "--column")
    found = cli.json(*arguments, "My review", "--text", rows)
    assert found["text"] == circuits.report(worded_model, text=TEXT, n_sequences=4).to_dict()["text"]
    assert "--column 'My review'" in found["command"]
    assert "no single column 'body'" in cli.error(*arguments, "body", "--text", rows)
    assert "no text was given" in cli.error(*arguments, "body")


def test_a_table_without_rows_has_a_header(cli, worded, tmp_path):
    for command, column in (("discover", "sender"), ("profile", "match_length")):
        cli.text(command, worded, "--csv", tmp_path / "t.csv")
        assert pd.read_csv(tmp_path / "t.csv")[column].empty


@pytest.mark.parametrize("command", [("text",), ("heads", "--text"), ("profile", "--pairs")])
def test_a_bad_file_is_refused_before_the_model_is_loaded(cli, command, tmp_path):
    for content, message in ((b"", "is empty"), (b"\x7fELF\x00", "not UTF-8"), ("é".encode("latin-1"), "not UTF-8")):
        (tmp_path / "a.txt").write_bytes(content)
        assert message in cli.error(command[0], "./no/model", *command[1:], tmp_path / "a.txt")
    assert "cannot read" in cli.error(command[0], "./no/model", *command[1:], tmp_path / "b.txt")


def test_profile(cli, tmp_path):
    (row,) = cli.json("profile", "toy", "--csv", tmp_path / "p.csv")["heads"]
    assert (row["head"], row["match_length"], row["loose"], row["prefers"]) == ("L1H0", 1, None, "frequent")
    assert pd.read_csv(tmp_path / "p.csv")["attention_at_1"][0] == pytest.approx(1)
    assert "Without a tokenizer" in cli.text("profile", "toy", "--heads", "L1H0")
