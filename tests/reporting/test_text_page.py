"""The page of `circuits text` in a real browser."""

import json

import pytest
from families import reading
from reader import PHONE, centre, downloaded_svg, tab_to, text_of

import circuits
from circuits.handbuilt import induction_model
from circuits.reporting import text_page

TEXT = " the <b> </script> to John said <b> </script> C"


@pytest.fixture(scope="module")
def study():
    return circuits.study_text(reading(induction_model(50, 64)), TEXT)


@pytest.fixture(scope="module")
def path(study, tmp_path_factory):
    text_page.save(path := tmp_path_factory.mktemp("text") / "t.html", study, "", files=["/home/me/my story.txt"])
    return path


def test_it_opens_with_the_text_the_heads_the_finding_and_the_best_passage(visit, study, path):
    best = study.passages[0]
    with visit(path) as page:
        assert page.inner_text("h1") == study.summary
        studied = " ".join(page.inner_text("#studied").split())
        assert "my story.txt: 9 tokens" in studied and "L1H0: the model's induction heads" in studied
        assert "An effect is the rise in a token's loss" in studied and "/home" not in studied
        caption = page.locator("[data-caption-of]:visible")
        assert (
            "help most" in caption.inner_text()
            and f"to {best['loss'] + best['effect']:.2f} nats" in caption.inner_text()
        )
        assert caption.locator("mark").all_text_contents() == [" </script>"] * 2
        assert page.locator("#passage").bounding_box()["y"] < 900
        assert "Misleading. The token before it has come earlier" in page.inner_text("#text")
        # The model has no other heads to draw.
        assert page.locator("#kinds th").all_text_contents() == ["kind", "effect", "loss", "share of tokens"]


def test_the_keyboard_reaches_the_menu_of_passages_and_the_download_follows_it(visit, pages, report):
    second = report.text.passages[1]
    with visit(pages["text"]) as page:
        tab_to(page, "passages-menu")
        page.keyboard.press("ArrowDown")
        assert f"from {second['loss']:.2f} to" in page.locator("[data-caption-of]:visible").inner_text()
        shades = page.evaluate("document.getElementById('passage').data[0].marker.color")
        assert shades == pytest.approx([token["effect"] for token in second["tokens"]])
        name, svg = downloaded_svg(page, "passage")
    assert name.endswith("text-passage-2.svg") and text_of(svg, "gtitle")[0].startswith("Rise in loss")


def check_that_a_token_shows_its_source(page, point):
    tokens = page.locator("#passage .barlayer .point")
    point(*centre(tokens.last))
    assert page.text_content(".hovertext").endswith("5 tokens back: the <b> </script> to")
    outlined = "all => all.filter((one) => parseFloat(one.firstChild.style.strokeWidth)).map((one) => one.textContent)"
    assert tokens.evaluate_all(outlined) == ["to", "C"]


def test_pointing_at_a_token_shows_its_source(visit, path):
    with visit(path) as page:
        check_that_a_token_shows_its_source(page, page.mouse.move)


def test_tapping_a_token_shows_its_source(visit, chromium, path):
    with visit(path, **PHONE) as page:
        check_that_a_token_shows_its_source(page, page.touchscreen.tap)


def test_the_command_writes_it_and_so_does_its_json(cli, worded, tmp_path):
    (text := tmp_path / "story.txt").write_text("A B C A B C A B D")
    page, plot, again = (tmp_path / name for name in ("t.html", "plot.html", "again.html"))
    for _ in range(2):  # A second run replaces its own page.
        found = cli.json("text", worded, text, "--heads", "L1H0", "--method", "zero", "-o", page, "--plot", plot)
    assert "story.txt --heads L1H0 --method zero" in page.read_text() and page.read_text() == plot.read_text()
    (saved := tmp_path / "study.json").write_text(json.dumps(found))
    assert found["summary"] in cli.text("report", saved, "-o", again)
    assert "chosen by name" in again.read_text() and "give zero" in again.read_text()
    assert "already reads" in cli.error("text", worded, text, "-o", text)


def test_a_study_without_heads_says_so(visit, worded, tmp_path):
    text_page.save(tmp_path / "t.html", circuits.study_text(worded, "A B C A B C"), "")
    with visit(tmp_path / "t.html") as page:
        assert "no head of" in page.inner_text("h1") and "shows no induction" in page.inner_text("#text")
        assert page.locator("#kinds th").all_text_contents() == ["kind", "loss", "share of tokens"]
