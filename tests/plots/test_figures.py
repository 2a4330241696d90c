import re

import numpy as np
import pytest

import circuits
from circuits.handbuilt import Copy, Head, Match, build, rules
from circuits.plots import check_plots
from circuits.probe.attention.head_kinds import KINDS

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")


def test_equal_tokens_keep_their_own_cells(toy):
    figure = circuits.attention(toy, "L1H0", [1, 2, 1, 2]).plot()
    assert np.shape(figure.data[0].z) == (4, 4)
    assert [re.sub("<.*?>", "", figure.layout.xaxis.labelalias[x]) for x in figure.data[0].x] == ["1", "2", "1", "2"]


def test_a_kind_of_head_has_one_colour(toy_verdict, trained):
    verdict = toy_verdict
    boxes = {note.text: note.bgcolor for note in verdict.plot().layout.annotations}
    legend = {trace.name: trace.marker.color for trace in verdict.scores.plot().data[1:]}
    curves = {trace.name: trace.line.color for trace in trained.plot().data}
    assert boxes["L1H0"] == legend["induction (1)"] == curves["best induction score"] == KINDS["induction"].colour
    assert boxes["L0H0"] == legend["previous token (1)"] == curves["best previous-token score"] != boxes["L1H0"]


def test_edge_widths_follow_the_effects():
    figure = circuits.confirm(circuits.handbuilt.planted("negative").model).plot()
    widths = {trace.hovertext.split(":")[0]: trace.line.width for trace in figure.data}
    assert widths["L1H1 to output"] == pytest.approx(widths["L1H0 to output"] / 2, rel=1e-3)


def test_the_copying_figure_has_the_rules_total_and_all_heads_or_says_its_cut(monkeypatch):
    """Each of ten heads serves a tenth of the tokens."""
    tables = (20.0 * np.diag(np.arange(32) % 10 == share) for share in range(10))
    heads = [Head([Match("token", "previous", table)], Copy("token", "token", 20)) for table in tables]
    verdict = circuits.confirm(
        build({"token": 32, "position": 32, "previous": 32}, [[rules.previous_token(32)], heads])
    )
    (bars,) = verdict.plot("copying").data
    assert (bars.x[0], len(bars.x)) == (verdict.checks[-1].value, 11) and bars.y[0].startswith("total of 10")
    monkeypatch.setattr(check_plots, "_MAX_HEADS", 4)
    assert "the strongest 4 of 10 heads" in verdict.plot("copying").layout.xaxis.title.text
