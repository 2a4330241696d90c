"""The report says only what was shown."""

import html
import re
from dataclasses import replace

import numpy as np
import pytest
from families import byte_tokenizer, reading, tiny

import circuits
from circuits.handbuilt import Copy, build, planted, rules
from circuits.probe.checks import Bar
from circuits.probe.induction import five_checks

pytestmark = pytest.mark.usefixtures("no_trials", "short_search")


def words(report, folder):
    page = report.save(folder / "r.html").read_text()
    return " ".join(html.unescape(re.sub("<[^>]+>", "", page[page.index("<main>") : page.index("</main>")])).split())


def test_a_failed_check_shows_the_end_that_decided(toy, tmp_path):
    check = five_checks.check_behaviour(np.array([0.0, 0.1, 0.2, 0.3]), np.zeros(4), 50)
    assert check.value > 0.12 and check.status == "fail"
    verdict = circuits.confirm(planted("shortcut").model)
    page = words(circuits.report(replace(verdict, checks=(check, *verdict.checks[1:]))), tmp_path)
    assert "the unfavourable end of the 95% interval must clear the bar" in page
    assert "Accuracy, at the low end: 0%, not above 12%." in page
    assert Bar("", 0.4999, 0.5).formatted() == ("49.99%", "50.00%")


def test_candidates_are_called_candidates(cli, tmp_path):
    layers = [
        [rules.previous_token(64, "staging")],
        [rules.offset(64, 0, Copy("staging", "previous"))],
        [rules.induction()],
    ]
    model = build(dict.fromkeys(("token", "position", "previous", "staging"), 64), layers)
    circuits.save(model, tmp_path / "model")
    unconfirmed, absent = (
        words(circuits.report(one, search=False), tmp_path) for one in (model, planted("shortcut").model)
    )
    assert "candidate copier" in unconfirmed and "no candidate head to check" in absent
    assert not re.search(r"were (chosen|tested)", absent) and not re.search(
        r"induction ?copies|feeds keys", unconfirmed
    )
    shown = cli.text("confirm", tmp_path / "model", "--no-search")
    assert "candidate induction heads" in shown


def test_a_label_and_a_role_are_told_apart(tmp_path):
    page = words(circuits.report(planted("unread").model), tmp_path)
    assert "Heads with the label “previous token”: 2. With the role “feeds keys”: 1. With both: 1." in page


def test_the_users_text_is_as_typed_and_its_cut_is_stated(tmp_path):
    text = "It’s 東京 😀. " * 10  # noqa: RUF001
    model = reading(tiny("gpt2", vocab_size=300, max_position_embeddings=256), byte_tokenizer())
    page = words(circuits.report(model, text=text, n_sequences=4), tmp_path)
    assert f"The first 128 of its 201 tokens: <s>{text[:70]}" in page and "\ufffd" not in page
