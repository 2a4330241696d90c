"""What a reader does with a page: download, sort, point, print, and read it in the dark."""

import itertools
import re
from dataclasses import replace
from operator import itemgetter

import pandas as pd
import pytest
from families import reading, tiny, tokenizer_of

import circuits
from circuits.plots import image_export
from circuits.reporting import circuit_page

WORDS = ["<s>", "<unk>", *(f" {letter}" for letter in "abcdefghij"), " " + "verylongtoken" * 5, "=1+1", "\n"]
TEXT = ("".join(WORDS[2:-2]) + "\n=1+1") * 12
BOXES = "all => all.map((one) => one.getBoundingClientRect().toJSON())"


@pytest.fixture(scope="session")
def report():
    model = reading(tiny("gpt2", num_attention_heads=16, max_position_embeddings=160), tokenizer_of(WORDS))
    found = circuits.report(model, text=TEXT, n_sequences=4, early=5, late=40)
    study = circuits.study_text(model, TEXT, "L1H0", context=40)
    return replace(found, text=replace(study, passages=tuple(one | {"before": "=1+1"} for one in study.passages)))


@pytest.fixture(scope="session")
def pages(report, toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    circuit_page.save(folder / "circuit.html", circuits.discover(toy), "")
    return {"report": report.save(folder / "report.html"), "circuit": folder / "circuit.html"}


def downloads(page, selector):
    """What each of these buttons hands to the browser. Only Chromium lets Playwright catch the file itself."""
    page.evaluate("window.saved = []; HTMLAnchorElement.prototype.click = function () { saved.push(this.href) }; 0")
    buttons = page.locator(selector)
    buttons.evaluate_all("all => all.forEach((one) => one.click())")
    page.wait_for_function(f"() => saved.length === {buttons.count()}")
    return page.evaluate("saved")


@pytest.mark.parametrize("name", ["report", "circuit"])
def test_every_figure_and_table_can_be_downloaded(visit, pages, name):
    with visit(pages[name], drawn=".main-svg") as page:
        for label, start, each in (
            ("SVG", "data:image/svg+xml", ".js-plotly-plot"),
            ("PNG", "data:image/png", ".js-plotly-plot"),
            ("CSV", "blob:", "table"),
        ):
            found = downloads(page, f".downloads button:text('{label}')")
            assert len(set(found)) == page.locator(each).count() > 0 and all(one.startswith(start) for one in found)


def test_downloaded_files_hold_the_numbers_and_text_stays_text(visit, chromium, pages, report):
    with visit(pages["report"]) as page:

        def download(label):
            with page.expect_download() as waiting:
                page.get_by_label(f"Download {label}").last.click()
            return waiting.value.path()

        heads = pd.read_csv(download("heads as CSV")).set_index("head")["induction"]
        assert dict(heads) == pytest.approx(dict(report.to_frame().set_index("head")["induction"]), rel=1e-12)
        assert pd.read_csv(download("kinds as CSV"))["effect low"][0] == pytest.approx(
            report.text.kinds[0]["effect_low"]
        )
        assert pd.read_csv(download("passages as CSV"))["passage"].str.startswith("'=1+1").all()
        assert "Attention of L" in download("attention as SVG").read_text()
        assert download("circuit as PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("width", [1280, 375])
def test_attention_pictures_are_named_and_their_labels_never_overlap(visit, pages, width, tmp_path):
    model = reading(tiny("gpt2"), tokenizer_of(WORDS))
    image_export.save(tmp_path / "alone.html", circuits.attention(model, "L0H0", TEXT[:500]).plot())
    for path, selector in ((pages["report"], ".view"), (tmp_path / "alone.html", ".js-plotly-plot")):
        with visit(path, width) as page:
            for view in page.locator(selector).all():
                assert (
                    re.match(r"Attention of L\dH\d", view.locator(".gtitle").text_content())
                    and view.locator(".colorbar").count()
                )
                assert view.locator(".gtitle").bounding_box()["y"] >= view.locator("svg").first.bounding_box()["y"]
                assert view.locator(".hm image").bounding_box()["width"] > 130
                for axis, start, end in (("x", "left", "right"), ("y", "top", "bottom")):
                    boxes = sorted(view.locator(f".{axis}tick text").evaluate_all(BOXES), key=itemgetter(start))
                    assert len(boxes) > 7 and all(
                        one[end] <= other[start] + 1 for one, other in itertools.pairwise(boxes)
                    )
            assert any(text.startswith("·") for text in view.locator(".ytick text").all_text_contents())


def test_tooltips_stay_on_a_phones_screen(visit, pages):
    with visit(pages["report"], 375) as page:
        for selector in ("#map .nsewdrag", "[data-figure=text_passage] .barlayer .point >> nth=9"):
            (area := page.locator(selector)).scroll_into_view_if_needed()
            box = area.bounding_box()
            for across in (0.1, 0.4, 0.6, 0.9):
                page.mouse.move(box["x"] + across * box["width"], box["y"] + box["height"] / 2)
                page.wait_for_timeout(300)
                (tip,) = page.locator(".hovertext").evaluate_all(BOXES) or pytest.fail(f"no tooltip on {selector}")
                assert 15 <= tip["left"] < tip["right"] <= 360


def test_sorting_goes_to_the_top_keeps_the_focus_and_shows_its_direction(visit, pages):
    with visit(pages["report"], 375) as page:
        scroller = page.locator(".scroll:has(#table)")
        for column, at, directions in (
            ("sink", 6, ("descending", "ascending")),
            ("head", 0, ("ascending", "descending")),
        ):
            page.focus(f"#table th button:text-is('{column}')")
            for direction in directions:
                scroller.evaluate("one => one.scrollTo(200, 500)")
                page.keyboard.press("Enter")
                cells = page.locator(f"#table td:nth-child({at + 1})").all_text_contents()
                values = [tuple(map(int, re.findall(r"\d+", cell))) for cell in cells]
                assert values == sorted(values, reverse=direction == "descending") and values[0] != values[-1]
                assert (
                    page.locator(f"[aria-sort={direction}]").text_content()
                    == column
                    == page.evaluate("document.activeElement.textContent")
                )
                assert scroller.evaluate("one => [one.scrollTop, one.scrollLeft > 0]") == [0, True]
                assert page.locator("#table td").first.bounding_box()["x"] == pytest.approx(
                    scroller.bounding_box()["x"], abs=1
                )


def test_each_number_of_a_heads_panel_has_its_own_name_and_meaning(visit, toy, tmp_path):
    verdict = circuits.confirm(toy)
    with visit(circuits.report(verdict).save(tmp_path / "r.html")) as page:
        names, meanings = (page.locator(f"#scores {part}").all_text_contents() for part in ("b", "small"))
        assert len(set(names)) == len(set(meanings)) == 6 and "do not add up" in page.inner_text("#detail")
        assert page.inner_text("[data-score=right_token] .number") == f"{verdict.checks[-1].value:.2f}"


@pytest.mark.parametrize("name", ["report", "circuit"])
def test_print_keeps_every_row_and_whole_figures_and_the_screen_can_be_dark(visit, chromium, pages, name):
    with visit(pages[name], drawn=".main-svg") as page:
        style = "([one, name]) => getComputedStyle(document.querySelector(one))[name]"
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(style, ["body", "backgroundColor"]) == "rgb(26, 26, 26)"
        assert "invert" in page.evaluate(style, [".js-plotly-plot", "filter"])
        page.emulate_media(media="print")
        page.add_style_tag(content="main { width: 600px }")
        assert page.evaluate(style, ["body", "backgroundColor"]) == "rgb(255, 255, 255)"
        assert page.evaluate(style, [".figure", "breakInside"]) == "avoid"
        assert page.locator(".scroll").evaluate_all(
            "all => all.every((one) => one.scrollHeight <= one.clientHeight + 1)"
        )
        right = page.locator("main").evaluate_all(BOXES)[0]["right"]
        assert all(box["right"] <= right + 1 for box in page.locator(".main-svg, .nsewdrag, table").evaluate_all(BOXES))
