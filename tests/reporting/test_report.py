"""The report in a real browser."""

from dataclasses import replace

import pytest
from comparisons import own_task
from families import HOSTILE, reading

import circuits
from circuits.handbuilt import Copy, build, induction_model, planted, rules
from circuits.plots import image_export
from circuits.reporting import circuit_page


def test_clicking_a_head_shows_its_scores_and_pattern(visit, tmp_path):
    model = planted("zoo").model
    with visit(circuits.report(model).save(tmp_path / "r.html")) as page:
        assert page.inner_text("#chosen") == "L1H0: induction"
        cells = page.locator("#map .nsewdrag")
        cells.scroll_into_view_if_needed()
        box = cells.bounding_box()
        page.mouse.click(box["x"] + box["width"] * 3.5 / 6, box["y"] + box["height"] / 4)
        page.wait_for_selector("#chosen:text('L0H3: sink')")
        assert page.inner_text("[data-score=sink] .number") == "1.00"

        page.click("#table button:text('L0H2')")
        drawn = page.evaluate("document.querySelector('.view').data[0].z.at(-1)")
        assert drawn == pytest.approx(circuits.attention(model, "L0H2").patterns["L0H2"][-1], abs=1 / 255)

        page.select_option("#colouring", "sink")
        assert page.evaluate("document.getElementById('map').data[0].zmax") == 1
        page.click("#table th button:text('duplicate token')")
        assert page.inner_text("#table tbody td") == "L0H5"
        page.click("#table th button:text-is('head')")
        assert page.inner_text("#table tbody td") == "L0H0"


def test_hostile_tokens_and_names_stay_text(visit, worded, tmp_path):
    model = circuits.load(worded)
    model.cfg.model_name = name = "<img src=x onerror=alert(1)></script>"
    text, shown = (
        "A " + " ".join(HOSTILE) + "\n",
        ["<s>", "A", *(f"·{one}" if len(one) < 12 else f"·{one[:10]}…" for one in HOSTILE), "\\n"],
    )
    report = replace(circuits.report(model, text=text, n_sequences=4), command=name)
    with visit(report.save(tmp_path / "r.html")) as page:
        ticks = page.locator(".view").last.locator(".ytick text").all_text_contents()
        assert sorted(ticks) == sorted(shown)
        assert page.inner_text("h1").startswith(f"{name} shows no induction") and page.inner_text("pre") == name
    image_export.save(tmp_path / "figure.html", circuits.attention(model, "L0H0", text).plot())
    with visit(tmp_path / "figure.html") as page:
        assert [tick.strip() for tick in page.locator(".xtick text").all_text_contents()] == shown
        assert name.replace(" ", "") in page.text_content(".g-gtitle").replace(" ", "")


def test_an_unconfirmed_report_says_what_failed_and_fits_a_phone(visit, tmp_path):
    layers = [
        [rules.previous_token(64, "staging")],
        [rules.offset(64, 0, Copy("staging", "previous"))],
        [rules.induction()],
    ]
    model = build(dict.fromkeys(("token", "position", "previous", "staging"), 64), layers)
    with visit(circuits.report(model, search=False).save(tmp_path / "r.html"), width=375) as page:
        assert "composition failed" in page.inner_text("h1") and page.locator(".badge.fail").count() == 1
        assert page.evaluate("document.documentElement.scrollWidth") <= 375


@pytest.fixture(scope="session")
def circuit(llama):
    found = circuits.discover(llama, own_task(llama, 8), edges=150)
    return replace(found, provenance=found.provenance | {"model": HOSTILE[4]})


@pytest.mark.parametrize("width", [1280, 375])
def test_the_graph_shows_more_edges_and_brings_a_nodes_own_forward(visit, circuit, width, tmp_path):
    circuit_page.save(tmp_path / "c.html", circuit, "</script>")
    count = """(veiled) => {
        const traces = document.querySelector("[data-figure=graph]").data, veil = traces.findIndex((one) => one.fill);
        const own = (veiled ? traces.slice(0, veil) : traces.slice(veil)).filter((one) => !one.name && !one.text);
        return own.filter((one) => one.visible !== false).flatMap((one) => one.hovertext).filter(Boolean);
    }"""
    with visit(tmp_path / "c.html", width, ".slider-rail-touch-rect") as page:
        assert HOSTILE[4] in page.inner_text("h1") and page.evaluate("document.documentElement.scrollWidth") <= width
        assert (len(page.evaluate(count, True)), page.evaluate(count, False)) == (50, [])
        rail = page.locator(".slider-rail-touch-rect")
        rail.click(position={"x": rail.bounding_box()["width"] - 2, "y": 5}, force=True)
        page.wait_for_function(f"() => ({count})(true).length === {circuit.size}")

        label = page.locator("[data-figure=graph] .textpoint text", has_text="M1")
        label.scroll_into_view_if_needed()
        box, own = label.bounding_box(), sum("MLP1" in edge for edge in circuit.edges + circuit.backups)
        for expected in (own, 0):
            page.wait_for_timeout(500)  # Two quick clicks would be one double click.
            page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
            page.wait_for_function(f"() => ({count})(false).length === {expected}")
            assert all("MLP1" in text for text in page.evaluate(count, False)) and own


def test_a_passage_alone_shows_its_title(visit, tmp_path):
    study = circuits.study_text(reading(induction_model(50, 64)), " A B C A B C", "L1H0")
    image_export.save(tmp_path / "alone.html", study.plot("passage"))
    with visit(tmp_path / "alone.html", 375, ".colorbar") as page:
        assert page.locator(".gtitle").bounding_box()["y"] >= page.locator("svg").first.bounding_box()["y"]


@pytest.mark.parametrize("width", [1280, 375])
def test_a_token_of_a_passage_shows_its_source(visit, width, tmp_path):
    report = circuits.report(reading(induction_model(50, 64)), text=" the <b> </script> to John said <b> </script> C")
    with visit(report.save(tmp_path / "r.html"), width) as page:
        assert page.locator("#passages tbody tr").first.locator("mark").all_text_contents() == [" </script>"] * 2
        tokens = page.locator("[data-figure=text_passage] .barlayer .point")
        tokens.last.scroll_into_view_if_needed()
        box = tokens.last.bounding_box()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        assert page.text_content(".hovertext").endswith("5 back: the <b> </script> to")
        outlined = tokens.evaluate_all("all => all.filter((one) => parseFloat(one.firstChild.style.strokeWidth))"
                                       ".map((one) => one.textContent)")  # fmt: skip
        assert outlined == ["to", "C"] and page.evaluate("document.documentElement.scrollWidth") <= width
