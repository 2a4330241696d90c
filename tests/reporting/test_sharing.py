"""Pages and figures are made to be shared. They offer no upload, and hold no folder's name and no unasked column."""

import json
import shutil
from pathlib import Path

import pytest

import circuits
from circuits.base_names import base_name

pytestmark = pytest.mark.usefixtures("no_trials", "short_search")

STORED = sorted((Path(__file__).parent.parent / "stored/result-v1").glob("*.json"))


@pytest.fixture
def home(worded, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "zelda"))
    shutil.copytree(worded, home / "client/m")
    shutil.copytree(worded, home / "rival/m")
    rows = [{"id": 1, "api_key": "sk-hunter2", "review": "A B C A B C"}, {"id": 2}]
    (home / "client/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (home / "client/pairs.csv").write_text("clean,corrupt,answer\nA B,A C,Mary\n")
    monkeypatch.chdir(home)
    return home


@pytest.mark.parametrize(
    "command",
    [
        "report ~/client/m --text HOME/client/rows.jsonl --column review --sequences 4 -o",
        "report client/m --text client/rows.jsonl --column review --sequences 4 -o",
        "discover ~/client/m HOME/client/pairs.csv -o",
        "text ~/client/m HOME/client/rows.jsonl --column review --heads L1H0 --plot",
        "text client/m client/rows.jsonl --column review --heads L1H0 -o",
        "patch HOME/client/m client/pairs.csv --plot",
        "compare ~/client/m ~/rival/m client/pairs.csv --plot",
        "cost ~/client/m --plot",
    ],
)
def test_a_page_holds_base_names(cli, command, home, tmp_path):
    cli.text(*(word.replace("HOME", str(home)) for word in command.split()), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert not [secret for secret in ("zelda", "client/", "client\\u002f", "rival/", "hunter2") if secret in page]


def test_a_page_from_a_saved_result_and_a_survey_hold_base_names(cli, home, tmp_path):
    (saved := home / "client/v.json").write_text(json.dumps(cli.json("confirm", "~/client/m", "--sequences", 4)))
    cli.text("report", saved, "-o", tmp_path / "page.html")
    assert "zelda" not in (tmp_path / "page.html").read_text()
    figure = circuits.run_survey(["~/client/m", "~/rival/m"], n_sequences=4).plot()
    assert [name.split("<br>")[0] for name in figure.data[0].y] == ["m", "m (2)"]


@pytest.mark.parametrize("name", ["gpt2", "EleutherAI/pythia-70m", "EleutherAI/pythia-70m@refs/pr/1", "toy (A)"])
def test_a_hub_name_stays_whole(name):
    assert base_name(name) == name


@pytest.mark.parametrize("command", [("report", "-o", "r.html"), ("heads",)])
def test_records_are_never_studied_as_raw_text(cli, command, home):
    assert "no single column of text" in cli.error(command[0], "client/m", "--text", "client/rows.jsonl", *command[1:])


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_no_figure_asks_for_the_upload_button(path):
    assert "sendChartToCloud" in circuits.load_result(path).plot().layout.modebar.remove


def test_no_upload_button_is_drawn_in_a_page_or_by_plotly_itself(browser, cli, tmp_path):
    cli.text("toy", "--plot", tmp_path / "ours.html")
    figure = circuits.handbuilt.run_toy().plot()
    figure.write_html(tmp_path / "notebook.html")
    figure.update_layout(modebar_remove=[]).write_html(tmp_path / "control.html", config={"showSendToCloud": True})
    offered = {}
    for path in tmp_path.glob("*.html"):
        page = browser.new_page()
        page.goto(path.as_uri())
        page.wait_for_selector(".main-svg" if path.stem == "ours" else ".modebar-btn", state="attached")
        titles = page.eval_on_selector_all(".modebar-btn", "buttons => buttons.map(b => b.dataset.title)")
        offered[path.stem] = any("Share" in title or "Studio" in title for title in titles)
        page.close()
    assert offered == {"ours": False, "notebook": False, "control": True}


def test_a_label_with_a_slash_is_no_path():
    assert base_name("tuned w/ LoRA") == "tuned w/ LoRA"
    assert base_name("/home/me/w/ LoRA/m") == base_name("client/runs/m") == "m"
