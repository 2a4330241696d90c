"""Makes the README's pictures. Needs Chromium on the PATH."""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import circuits

PICTURES = Path(__file__).parent / "pictures"

with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
    report, toy = Path(scratch) / "report.html", Path(scratch) / "toy.html"
    circuits.report("gpt2").save(report)
    circuits.handbuilt.run_toy(vocab_size=16, length=8).plot("sequence").write_html(toy)

    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    for path, part in ((report, "header"), (toy, ".js-plotly-plot")):
        page = browser.new_page(viewport={"width": 1000, "height": 1000}, offline=True)
        page.goto(path.as_uri())
        page.wait_for_selector(".hm image")
        box = page.locator(part).bounding_box()
        top = {"x": 0, "y": 0, "width": 1000, "height": box["y"] + box["height"] + 20}
        page.screenshot(path=PICTURES / f"{path.stem}.png", clip=top)
