import json
import re

import numpy as np
import plotly.io
import pytest
from analyses import TEXT
from families import reading, tiny

import circuits
from circuits.probe.attention.kinds import KINDS

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")

RESULTS = {
    "scores": lambda m, t: circuits.score_heads(m),
    "confirmed": lambda m, t: circuits.confirm(circuits.handbuilt.planted("query_route").model),
    "report": lambda m, t: circuits.report(m, n_sequences=4),
    "screened": lambda m, t: circuits.patch_heads(m, t, top=3),
    "positions": lambda m, t: circuits.patch_heads(m, t, site="mlp"),
    "effect": lambda m, t: circuits.ablate(m, t, "L0H0"),
    "attribution": lambda m, t: circuits.logit_attribution(m, t),
    "composition": lambda m, t: circuits.composition(m),
    "ov": lambda m, t: circuits.ov_copying(m),
    "attention": lambda m, t: circuits.attention(m, ["L0H0", "L1H1", "L2H2"]),
    "reach": lambda m, t: circuits.reach(m, [16, 32], n_sequences=1),
    "text": lambda m, t: circuits.study_text(reading(tiny("gpt2")), TEXT, "L1H0", context=16),
    "profiles": lambda m, t: circuits.profile_heads(m, ["L1H0", "L2H1"], n_sequences=4),
    "toy": lambda m, t: circuits.handbuilt.run_toy(length=4, order=2),
    "cost": lambda m, t: circuits.cost.estimate("llama3-8b"),
    "curves": lambda m, t: circuits.limits.sensitivity([4, 8]),
    "survey": lambda m, t: circuits.run_survey(["toy", "./no/such/folder"]),
}


@pytest.mark.parametrize("name", RESULTS)
def test_every_result_is_strict_json_a_table_and_figures(name, llama, task):
    defaults = plotly.io.renderers.default, plotly.io.templates.default
    result = RESULTS[name](llama, task)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) and len(result.to_frame())
    assert "array(" not in repr(result) and len(repr(result)) < 3000
    with pytest.raises(circuits.CircuitsError) as caught:
        result.plot("?")
    for kind in re.search("one of (.*), not", str(caught.value))[1].split(", "):
        assert result.plot(kind).data
    assert (plotly.io.renderers.default, plotly.io.templates.default) == defaults


def test_equal_tokens_keep_their_own_cells(toy):
    figure = circuits.attention(toy, "L1H0", [1, 2, 1, 2]).plot()
    assert np.shape(figure.data[0].z) == (4, 4) and figure.data[0].x is None
    assert (figure.layout.xaxis.tickvals, figure.layout.xaxis.ticktext) == ((0, 1, 2, 3), ("1", "2", "1", "2"))


def test_a_kind_of_head_has_one_colour(toy, trained):
    verdict = circuits.confirm(toy)
    boxes = {note.text: note.bgcolor for note in verdict.plot().layout.annotations}
    legend = {trace.name: trace.marker.color for trace in verdict.scores.plot().data[1:]}
    curves = {trace.name: trace.line.color for trace in trained.plot().data}
    assert boxes["L1H0"] == legend["induction (1)"] == curves["best induction score"] == KINDS["induction"].colour
    assert boxes["L0H0"] == legend["previous token (1)"] == curves["best previous-token score"] != boxes["L1H0"]


def test_edge_widths_follow_the_effects():
    figure = circuits.confirm(circuits.handbuilt.planted("negative").model).plot()
    widths = {trace.hovertext.split(":")[0]: trace.line.width for trace in figure.data}
    assert widths["L1H1 to output"] == pytest.approx(widths["L1H0 to output"] / 2, rel=1e-3)
