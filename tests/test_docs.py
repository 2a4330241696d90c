"""The examples of docs/development.md, the steps of docs/trace.md, and the links between pages."""

import re

import pytest

from circuits.probe.attention.head_kinds import KINDS


@pytest.fixture
def examples(request):
    kinds, names = dict(KINDS), {"__name__": __name__}
    page = (request.config.rootpath / "docs/development.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    yield names
    KINDS.clear()
    KINDS.update(kinds)


def test_a_new_intervention(examples, llama, task):
    examples["test_blend"](llama, task)


def test_a_new_kind_of_head(examples, tmp_path):
    examples["test_second_next"](tmp_path)


def test_every_step_of_the_trace_names_code_that_exists(request):
    root = request.config.rootpath
    steps = re.findall(r"\| \d+ \| `(\S+\.py)`: `(\w+)`", (root / "docs/trace.md").read_text())
    assert len(steps) == 18
    for path, name in steps:
        assert re.search(rf"(def|class) {name}\b", (root / "src/circuits" / path).read_text()), (path, name)


def test_every_link_leads_to_a_file_and_a_heading(request):
    root = request.config.rootpath
    for page in [root / "README.md", root / "CHANGELOG.md", *root.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page.name, path, anchor)
