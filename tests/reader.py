"""What a reader does in a browser, for the tests of the pages."""

import urllib.parse
import xml.etree.ElementTree as ElementTree

WORDS = ["<s>", "<unk>", *(f" {letter}" for letter in "abcdefghij"), " " + "verylongtoken" * 5, "=1+1", "\n"]
TEXT = ("".join(WORDS[2:-2]) + "\n=1+1") * 12
BOXES = "all => all.map((one) => one.getBoundingClientRect().toJSON())"
PHONE = {"width": 375, "has_touch": True}


def downloads(page, buttons):
    """The name and URL of each button's file. Only Chromium lets Playwright catch the file itself."""
    note_link = "function () { saved.push([this.download, this.href]) }"
    page.evaluate(f"window.saved = []; HTMLAnchorElement.prototype.click = {note_link}; 0")
    buttons.evaluate_all("all => all.forEach((one) => one.click())")
    page.wait_for_function(f"() => saved.length === {buttons.count()}")
    return dict(page.evaluate("saved"))


def downloaded_svg(page, what):
    """The name and the root element of a figure's file."""
    ((name, url),) = downloads(page, page.get_by_label(f"Download {what} as SVG")).items()
    return name, ElementTree.fromstring(urllib.parse.unquote(url.partition(",")[2]))


def of_class(svg, name):
    return [element for element in svg.iter() if name in element.get("class", "").split()]


def text_of(svg, name):
    return ["".join(element.itertext()) for element in of_class(svg, name)]


def centre(locator):
    """Scroll to an element, and return the middle of it on the screen."""
    locator.evaluate("one => one.scrollIntoView({block: 'center'})")
    (box,) = locator.evaluate_all(BOXES)
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def tab_to(page, element_id):
    """Press Tab until the element has the focus."""
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.id") == element_id:
            return
    raise AssertionError(f"Tab skips #{element_id}")
