"""What a reader does with the page of an explanation."""

from reader import BOXES, PHONE, centre, downloaded_svg, tab_to


def shown(page):
    (text,) = page.locator("[data-evidence-of]:visible").all_inner_texts()
    return " ".join(text.split())


def text_in_figure(page, text):
    return centre(page.locator("#mechanism .scatterlayer text", has_text=text).first)


def test_it_opens_with_the_task_the_figure_and_the_sentences(visit, pages, explanation):
    with visit(pages["explanation"]) as page:
        assert page.locator("h2").all_inner_texts()[:4] == [
            "The task",
            "The mechanism",
            "How far it holds",
            "All edges",
        ]
        assert "100% of the time" in page.inner_text("#task")
        assert all(group["summary"] in shown(page) for group in explanation.groups)
        assert page.inner_text("#edges-listed") == f"The circuit: {len(explanation.edges)} edges"


def test_a_mouse_chooses_a_group_or_a_head_in_it(visit, pages):
    with visit(pages["explanation"]) as page:
        page.mouse.click(*text_in_figure(page, "G3"))
        assert shown(page).startswith("G3: L2H0 At END") and "G2, into q" in shown(page)
        assert page.locator("#mechanism .faded").count() and page.locator("#mechanism .chosen").count()
        page.mouse.click(*text_in_figure(page, "L1H0"))
        assert shown(page).startswith("L1H0 at END, in G2") and "keys from L0H0 at S2" in shown(page)
        assert "On repeated random tokens, which are not this task" in shown(page)
        _, svg = downloaded_svg(page, "mechanism")
        assert svg.get("width") == "528" and "faded" not in str([part.get("class") for part in svg.iter()])
        outline = page.locator("#mechanism .chosen .js-fill").last
        centre(outline)
        (box,) = outline.evaluate_all(BOXES)
        for x, chosen in ((box["right"] + 4, ""), (box["right"] - 2, "G2"), (box["left"] - 4, "")):
            page.mouse.click(x, box["top"] + 3)
            assert page.input_value("#chosen-part") == chosen
        page.mouse.click(*text_in_figure(page, "logits"))
        assert not page.locator("#mechanism .faded").count() and shown(page).startswith("G1")


def test_a_finger_chooses_a_group_and_then_its_head(visit, chromium, pages):
    with visit(pages["explanation"], **PHONE) as page:
        for start in ("G3: L2H0", "L2H0 at END"):
            page.touchscreen.tap(*text_in_figure(page, "L2H0"))
            assert shown(page).startswith(start)
            assert page.locator("#evidence h3:visible").bounding_box()["y"] < 900


def test_the_keyboard_reaches_all_evidence(visit, pages):
    with visit(pages["explanation"]) as page:
        tab_to(page, "chosen-part")
        page.keyboard.press("ArrowDown")
        assert shown(page).startswith("G1: L0H0")
        page.locator("#evidence .choice:visible", has_text="G2").first.press("Enter")
        assert shown(page).startswith("G2: L1H0") and page.evaluate("document.activeElement.id") == "chosen-part"
        page.keyboard.press("End")
        assert "in no group" in shown(page) and "estimated by a gradient" in shown(page)
        page.keyboard.press("Escape")
        assert shown(page).startswith("G1 L0H0")
