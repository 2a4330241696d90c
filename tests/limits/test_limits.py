import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import softmax

from circuits import CircuitsError, limits


@given(st.integers(2, 500), st.floats(-15, 15))
def test_the_weight_is_a_softmax_and_the_gap_its_inverse(T, gap):
    weight = limits.weight_for_gap(T, gap)
    assert weight == pytest.approx(softmax([gap] + [0] * (T - 1))[0])
    assert limits.gap_for_weight(T, weight) == pytest.approx(gap, abs=1e-6)


@pytest.mark.filterwarnings("error")
def test_extremes_and_arrays():
    assert limits.weight_for_gap([10, 10**30, 1, 1], [1e6, -1e6, -5, -np.inf]).tolist() == [1, 0, 1, 1]
    assert limits.gap_for_weight(10, [0, 1]).tolist() == [-np.inf, np.inf]
    assert isinstance(limits.weight_for_gap(2, 0), float)


@pytest.mark.parametrize("T, p", [(1, 0.5), (5, 1.5), (5, np.nan)])
def test_a_gap_that_does_not_exist(T, p):
    with pytest.raises(CircuitsError):
        limits.gap_for_weight(T, p)


def test_the_toy_follows_the_curve_and_log_sharpness_holds_it():
    T = np.array([8, 64, 256])
    fixed, growing = limits.dilution(T, sharpness=3).measured.values()
    assert_allclose(fixed, np.e**3 / (np.e**3 + T - 1), atol=1e-5)
    assert_allclose(growing, fixed[0], atol=1e-5)


def test_one_tokens_influence_falls_as_one_over_T():
    found = limits.sensitivity()
    (change,), (bound,) = found.measured.values(), found.predicted.values()
    assert (change < bound).all() and np.polyfit(np.log(found.x), np.log(change), 1)[0] == pytest.approx(-1, abs=0.05)


@pytest.mark.parametrize("layers, seed", [(8, 0), (8, 1), (48, 2)])
def test_only_attention_alone_collapses(layers, seed):
    alone, residual = limits.rank_collapse(layers, seed=seed).measured.values()
    assert alone[-1] < 1e-10 and residual[-1] > 0.8


def test_a_fixed_state_overflows_where_softmax_does_not():
    exact, linear = limits.linear_attention([16, 128, 512], width=16).measured.values()
    assert exact.tolist() == [1, 1, 1] and linear[0] == 1 > linear[1] > linear[2] < 0.3


def test_timings_come_with_the_growth_that_the_flops_predict():
    predicted = limits.time_attention([16, 32]).predicted
    assert [curve[1] / curve[0] for curve in predicted.values()] == pytest.approx([4, 2 * 33 / 17])
    with pytest.raises(CircuitsError, match="the limit is"):
        limits.time_attention([100_000])
