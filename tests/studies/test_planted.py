from dataclasses import replace

import pytest
import torch

import circuits
from circuits.handbuilt import PLANTED, planted
from circuits.studies.planted_selftest import grade_confirm


@pytest.fixture(scope="module")
def selftest():
    """The example in its docstring has the default seed."""
    return circuits.selftest(seed=7)


def test_the_probe_is_right_on_every_model_plain_and_disguised(selftest):
    assert [model["found"] for model in selftest.models] == [model["truth"] for model in selftest.models]
    frame = selftest.to_frame()
    assert (frame.label == frame.true_label).all() and selftest.passed and len(selftest.models) == 2 * len(PLANTED)
    assert {model["model"]: model["found"]["route"] for model in selftest.models}["query_route"] == "query"
    assert [(row["disguised"], row["explain"]) for row in selftest.mechanisms] == [(False, "right"), (True, "right")]


def test_the_usual_test_is_fooled_by_the_decoys(selftest):
    heads = selftest.to_frame().query("not disguised").set_index(["model", "head"])
    real = heads.loc["toy", "L1H0"]
    for decoy in (("shortcut", "L0H0"), ("silent", "L1H1"), ("negative", "L1H1")):
        assert heads.loc[decoy].fixed_period == pytest.approx(1, abs=1e-4)
        assert heads.loc[decoy].detector_induction == pytest.approx(real.detector_induction, abs=1e-3)
    assert selftest.plot().data[0].x == pytest.approx([1] * 12, abs=1e-4)


def test_a_wrong_truth_is_marked_wrong():
    plant = planted("toy")
    assert not grade_confirm(replace(plant, circuit={**plant.circuit, "route": "query"}), 0)["correct"]
    assert not grade_confirm(replace(plant, labels={**plant.labels, "L0H0": "sink"}), 0)["correct"]


def test_either_backup_alone_shows_nothing():
    model = planted("backup").model
    task = circuits.induction_task(model)
    effects = [
        circuits.ablate(model, task, heads, method="zero", metric="accuracy").effect
        for heads in ("L1H0", "L1H1", ["L1H0", "L1H1"])
    ]
    assert effects == [0, 0, -1]


def test_a_disguise_hides_the_blocks_and_moves_the_heads():
    plain, disguised = planted("zoo"), planted("zoo", disguise=0)
    assert plain.labels != disguised.labels
    assert (plain.model.W_E == 0).float().mean() > 0.9 and not torch.any(disguised.model.W_E == 0)
