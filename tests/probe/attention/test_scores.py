import numpy as np
import pytest
import scipy.stats
import torch
from families import tiny
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import circuits
from circuits.handbuilt import induction_model, planted
from circuits.probe.attention.attention_sums import AttentionSums, Corpus
from circuits.probe.attention.head_scores import score_on_repeats
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import parse_head, parse_heads
from circuits.probe.stats import estimate, interval


def test_the_toy_scores_have_their_closed_forms(toy):
    scores = circuits.score_heads(toy)
    previous, induction = scores.to_frame().to_dict("records")
    assert (previous["label"], previous["offset"], induction["label"]) == ("previous_token", 1, "induction")
    assert (previous["previous_token"], induction["induction"], induction["induction_low"]) == pytest.approx(
        (1, 1, 1), abs=1e-5
    )
    assert induction["induction_null"] < 0.03
    assert induction["copying"] == pytest.approx(20 * (1 - 1 / 64), abs=1e-3)


def test_even_attention_scores_its_nulls():
    scores = circuits.score_heads(planted("zoo").model)
    for name in ("previous_token", "duplicate_token", "induction", "sink"):
        assert scores[name][0, 4] == pytest.approx(scores[f"{name}_null"][0, 4], abs=1e-6)
    assert (scores["label"][0, 1], scores["offset"][0, 1]) == ("positional", 3)


def test_a_head_with_no_clear_pattern_is_other():
    assert circuits.score_heads(tiny("llama", initializer_range=1.0)).heads("other")


def test_rows_are_not_renormalised():
    model = induction_model()
    model.add_hook("blocks.1.attn.hook_pattern", lambda pattern, hook: 0.6 * pattern)
    assert circuits.score_heads(model)["induction"][1, 0] == pytest.approx(0.6, abs=1e-5)


def test_out_of_reach_is_null_in_json_and_noted_in_the_verdict():
    verdict = circuits.confirm(tiny("gpt_neo"), n_sequences=4)
    row = verdict.scores.to_dict()["heads"][4]
    assert (row["head"], row["induction"], row["out_of_reach"]) == ("L1H0", None, True)
    assert verdict.notes[0].startswith("Layers 1 have a window")


@pytest.mark.filterwarnings("ignore:The text is too short")
def test_text_is_scored_where_its_tokens_repeat(worded):
    model, text = circuits.load(worded), "A B C B C"
    pattern = circuits.attention(model, "L1H2", text).patterns["L1H2"]
    scores = circuits.score_heads(model, text=text)
    assert scores["induction"][1, 2] == pytest.approx((pattern[4, 3] + pattern[5, 4]) / 2, abs=1e-6)
    assert scores["duplicate_token"][1, 2] == pytest.approx((pattern[4, 2] + pattern[5, 3]) / 2, abs=1e-6)
    assert scores["induction_null"][1, 2] == pytest.approx((1 / 5 + 1 / 6) / 2)


@pytest.mark.filterwarnings("ignore:The text is too short")
def test_text_without_repeats_has_no_induction_score(worded):
    scores = circuits.score_heads(worded, text="A B C Mary John")
    assert np.isnan(scores["induction"]).all() and not scores["out_of_reach"].any()


def test_text_longer_than_the_context_loses_no_token(worded):
    about = circuits.score_heads(worded, text="A" + " B C" * 100).provenance
    assert (about["sequences"], about["text_tokens"]) == (3, 201 + 3)


def test_scoring_computes_no_logits(llama):
    shapes = []
    hook = llama.unembed.hook_out.register_forward_hook(lambda module, inputs, output: shapes.append(output.numel()))
    with hook, open_model(llama) as adapter:  # `score_heads` first makes the trials of which ids the model knows.
        score_on_repeats(Vocabulary(adapter), seed=0)
    assert shapes and not any(shapes)


def test_non_finite_attention_names_its_layer():
    model = circuits.load(tiny("gpt2"))
    model.blocks[1].attn.W_Q.detach()[0, 0, 0] = torch.nan
    with pytest.raises(circuits.CircuitsError, match="attention of layer 1 is not finite"):
        circuits.score_heads(model)


@given(st.lists(st.integers(-100, 100), min_size=2, max_size=30, unique=True))
def test_the_interval_of_a_mean_is_students(values):
    found, expected = estimate(values), scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(expected))


def test_the_interval_of_a_ratio_covers_the_truth():
    rng = np.random.default_rng(0)
    gaps = rng.normal(3, 1, (1000, 16))
    found = [estimate(0.4 * gap + rng.normal(0, 0.5, 16), denominators=gap) for gap in gaps]
    assert np.mean([one.low < 0.4 < one.high for one in found]) == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize("written", ["L5H10", "l5h10", "5.10", (5, 10), [np.int64(5), 10]])
def test_ways_to_write_a_head(written):
    assert [str(head) for head in parse_heads(written, 12, 12)] == ["L5H10"]


@pytest.mark.parametrize("written", [5.10, "5", "L5", (5,), None])
def test_what_is_no_head(written):
    with pytest.raises(circuits.CircuitsError, match="a head is written"):
        parse_head(written)


def test_a_misspelt_statistic_is_an_error(toy):
    with (
        open_model(toy) as adapter,
        pytest.raises(circuits.CircuitsError, match="one of .*induction.*, not 'inductoin'"),
    ):
        AttentionSums(adapter, Corpus(*torch.zeros(3, 1, 8, dtype=torch.long))).mean("inductoin")
    for caught in (circuits.CircuitsError, KeyError):
        with pytest.raises(caught, match="^the column must be one of"):
            circuits.score_heads(toy)["inductoin"]


def test_scoring_waits_for_the_device_no_more_often_in_a_deeper_model():
    class Waits(TorchFunctionMode):
        """Counts what makes a GPU stop: moving to the CPU, reading a number, and shapes that depend on values."""

        count = 0

        def __torch_function__(self, function, types, arguments=(), options=None):
            indices = tree_leaves(arguments[1:]) if function.__name__ == "__getitem__" else []
            self.count += any(getattr(index, "dtype", None) == torch.bool for index in indices)
            self.count += function.__name__ in ("cpu", "item", "tolist", "numpy", "nonzero", "__bool__", "__int__")
            return function(*arguments, **options or {})

    def waits(layers):
        with open_model(tiny("llama", num_hidden_layers=layers)) as adapter:
            tokens = torch.arange(40).repeat(2, 1) % 20
            tally = AttentionSums(adapter, Corpus(tokens, torch.zeros_like(tokens), tokens))
            tally.run(lambda amount: None, copying=True)  # What the model allows is found out once.
            with Waits() as mode:
                tally.run(lambda amount: None, copying=True)
        return mode.count

    assert 0 < waits(2) == waits(6) < 10


def test_an_absent_example_does_not_count_even_if_it_is_not_a_number():
    assert_allclose(interval([1.0, np.nan, 3.0], present=[True, False, True]), interval([1.0, 3.0]))
