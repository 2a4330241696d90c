import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import circuits
from circuits import CircuitsError
from circuits.handbuilt import Copy, Head, Match, Mlp, build, induction_model, nonzero_weights, planted, rules, weights

STORED = Path(__file__).parent.parent / "stored"
BLOCKS = {"position": 4, "unused": 0, "token": 5, "flag": 1, "before": 5}
TABLE = np.random.default_rng(0).integers(-3, 4, size=(5, 4))


@pytest.fixture(scope="module")
def model():
    reader = Head([Match("before", "position", TABLE)], Copy("flag", "token", np.full((1, 5), -2)))
    mlp = Mlp(Copy("before", "flag", np.ones((5, 1))), threshold=0.25)
    return build(BLOCKS, [[rules.previous_token(4, "before"), mlp], [], [Head(), reader]], name="mine")


def hovers(figure, name):
    (trace,) = [trace for trace in figure.data if trace.name == name]
    return list(trace.text)


def test_the_figure_shows_the_rules_that_were_written(model):
    figure = weights(model).plot()
    assert hovers(figure, "L2H1 W_Q") == [f"before {i}, column {j}: {TABLE[i, j]}" for i, j in np.argwhere(TABLE)]
    assert hovers(figure, "L2H1 W_O") == [f"token {i}, column 0: -2" for i in range(5)]
    assert hovers(figure, "MLP0 W_out") == [f"flag 0, column {j}: 1" for j in range(5)]
    headings = [note.text for note in figure.layout.annotations if note.text.startswith("<b>")]
    assert headings == ["<b>L0H0</b>", "<b>MLP0</b>, threshold 0.25", "<b>L2H1</b>"]

    ticks = figure.layout.yaxis
    assert ticks.ticktext == ("position", "token", "flag", "before") * 3
    for trace in figure.data[2:]:  # Each square is beside its block's name.
        nearest = np.abs(np.subtract.outer(trace.y, ticks.tickvals)).argmin(1)
        assert [ticks.ticktext[tick] for tick in nearest] == [text.split()[0] for text in trace.text]


def test_the_weights_are_the_models_as_they_are_now(model):
    changed = copy.deepcopy(model)
    with torch.no_grad():
        changed.blocks[1].attn.W_V[0, 9, 2] = 7
    rows = weights(changed).to_frame().query("node == 'L1H0'").to_dict("records")
    assert rows == [{"node": "L1H0", "matrix": "W_V", "block": "flag", "entries": 1, "min": 7, "max": 7}]


def test_the_blocks_survive_saving_and_no_analysis_sees_them(model, tmp_path):
    circuits.save(model, tmp_path)
    for again in (tmp_path, str(tmp_path), circuits.load(tmp_path, dtype="float64")):
        assert weights(again).to_frame().equals(weights(model).to_frame())
    named = circuits.composition(tmp_path).to_dict()
    manifest = tmp_path / "circuits.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"residual_blocks": []}))
    assert circuits.composition(tmp_path).to_dict() == named


def test_every_format_version_is_drawn():
    assert list(weights(STORED / "model-v3").blocks.items()) == [("token", 4), ("position", 3), ("previous", 4)]
    tokens = torch.tensor([[0, 3, 1]])
    expected = torch.eye(4)[tokens] + 3 * torch.eye(4)[[0, 0, 3]]
    assert torch.allclose(circuits.load(STORED / "model-v3")(tokens), expected, atol=1e-5)
    for old in ("model-v1", "model-v2"):
        assert set(weights(STORED / old).plot().layout.yaxis.ticktext) == {"stream"}


@pytest.mark.parametrize(
    "blocks",
    [None, 3, ["token"], [{"name": "token"}], [{"name": "token", "width": 4}], [{"name": 1, "width": 11}],
     [{"name": "a", "width": 12}, {"name": "b", "width": -1}], [{"name": "a", "width": "11"}]],
)  # fmt: skip
def test_damaged_blocks_get_one_line(blocks, tmp_path):
    manifest = shutil.copytree(STORED / "model-v3", tmp_path / "copy") / "circuits.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"residual_blocks": blocks}))
    with pytest.raises(CircuitsError, match="is damaged"):
        circuits.load(manifest.parent)


def test_the_toys_run_draws_the_model_that_it_ran():
    run = circuits.handbuilt.run_toy(vocab_size=8, length=3, order=2, sharpness=7, n_sequences=1)
    assert run.plot("weights") == weights(induction_model(8, 7, order=2, sharpness=7)).plot()
    assert hovers(run.plot("weights"), "L0H1 W_O")[0] == "2_back 0, column 0: 1"


def test_other_models_get_a_true_message(llama):
    plant = planted("toy", disguise=0)
    for other, message in (
        (plant.model, "no named blocks and few weights that are zero"),
        (plant, "pass its .model"),
        (llama, "only a hand-built model"),
        (torch.nn.Linear(1, 1), "only a hand-built model"),
        ("gpt2", "no folder that circuits.save wrote"),
        ("toy", "circuits.load"),
        (None, "what build returns"),
    ):
        with pytest.raises(CircuitsError, match=message):
            weights(other)


def test_many_weights_are_thinned_in_the_figure_and_too_many_refused(monkeypatch):
    table = np.ones((100, 100))
    table[31, 77] = -9
    dense = build({"token": 100, "position": 2}, [[Head([Match("token", "token", table)])]])
    figure = weights(dense).plot()
    drawn = hovers(figure, "L0H0 W_Q")
    assert len(drawn) < 4000 and "token 31, column 77: -9" in drawn and "largest" in figure.layout.title.subtitle.text
    monkeypatch.setattr(nonzero_weights, "_MAX_ENTRIES", 10_000)
    with pytest.raises(CircuitsError, match="too many"):
        weights(dense)


def test_a_model_of_zeros_says_so():
    found = weights(build({"token": 2, "position": 2}, [[Head()]]))
    assert "are zero" in repr(found) and "are zero" in found.plot().layout.title.subtitle.text
    assert found.to_frame().empty
