"""The examples of docs/development.md."""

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
