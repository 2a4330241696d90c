"""Makes the pictures of the README and the docs. Needs Chromium on the PATH.

It runs the README's commands, unless their pages are in the folder that is its argument.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import circuits
from circuits.cli import main

ROOT = Path(__file__).parent.parent
IOI_TEMPLATE = [
    *("--clean", "When {IO} and {S1} went to the {place}, {S2} gave a {thing} to"),
    *("--clean", "When {S1} and {IO} went to the {place}, {S2} gave a {thing} to"),
    *("--corrupt", "When {A} and {B} went to the {place}, {C} gave a {thing} to"),
    *("--answer", "{IO}", "--wrong-answer", "{S1}"),
]
COMMANDS = {
    "report": ["report", "gpt2", "-o"],
    "explanation": ["explain", "gpt2", ROOT / "examples/ioi.csv", "--edges", "100", "-o"],
    "mechanism": ["explain", "gpt2", ROOT / "examples/ioi-names.csv", *IOI_TEMPLATE, "--edges", "500", "-o"],
    "text": ["text", "gpt2", ROOT / "docs/method.md", "--context", "512", "-o"],
    "tables": ["toy", "--beside", "gpt2", "--plot"],
}
# The width of each page, and the part of it that is shown.
PARTS = {
    "report": (560, "[data-figure=circuit]"),
    "explanation": (560, "#mechanism"),
    "mechanism": (730, "#mechanism"),
    "text": (480, "#passage"),
    "toy": (1000, ".js-plotly-plot"),
    "tables": (760, ".js-plotly-plot >> nth=0"),
}

with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
    folder = Path(sys.argv[1] if sys.argv[1:] else scratch).resolve()
    for name, words in COMMANDS.items():
        if not (path := folder / f"{name}.html").exists():
            main([*map(str, words), str(path)])
    circuits.handbuilt.run_toy(vocab_size=16, length=8).plot("sequence").write_html(folder / "toy.html")

    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    for name, (width, part) in PARTS.items():
        page = browser.new_page(viewport={"width": width, "height": 1000}, offline=True)
        page.goto((folder / f"{name}.html").as_uri())
        page.wait_for_timeout(2000)
        page.locator(part).screenshot(path=ROOT / f"docs/pictures/{name}.png")
