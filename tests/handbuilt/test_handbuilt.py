import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import circuits
from circuits import CircuitsError, handbuilt
from circuits.handbuilt import Copy, Head, Match, Mlp, build, induction_model, rules


def followers(tokens, t, order=1):
    """The plain rule: what followed the earlier occurrences that match most of the last tokens, the nearer first."""
    match = {
        s: [s >= i and tokens[s - i] == tokens[t - i] for i in range(order)] for s in range(t) if tokens[s] == tokens[t]
    }
    found = [tokens[s + 1] for s in match if match[s] == max(match.values())]
    return {token for token in found if found.count(token) == max(map(found.count, found))}


@pytest.fixture(scope="module")
def small():
    return {order: handbuilt.induction_model(7, 16, order=order) for order in (1, 2, 3)}


@given(
    st.lists(st.integers(1, 6), min_size=2, max_size=15), st.sampled_from([(1, False), (1, True), (2, True), (3, True)])
)
def test_the_model_follows_the_plain_rule(small, tokens, setting):
    order, bos = setting
    tokens = [0] * bos + tokens
    predicted = small[order](torch.tensor([tokens]))[0].argmax(-1).tolist()
    for t, token in enumerate(predicted):
        assert token in (followers(tokens, t, order) or tokens[: t + 1])


@pytest.mark.parametrize("bos", [True, False])
def test_every_predictable_position_is_right_and_the_first_pass_is_not(bos):
    run = handbuilt.run_toy(bos=bos)
    assert run.predictable.tolist() == [False] * (24 + bos) + [True] * 23
    assert run.accuracy == 1 and run.accuracy_by_position[~run.predictable].mean() <= run.chance


def test_a_second_token_of_context_resolves_ambiguity():
    assert handbuilt.run_toy(replacement=True).accuracy == pytest.approx(0.78, abs=0.03)
    assert handbuilt.run_toy(replacement=True, order=2).accuracy == pytest.approx(0.99, abs=0.01)


def test_a_blunt_circuit_fails():
    assert handbuilt.run_toy(sharpness=0).accuracy < 0.1


def test_the_model_is_made_of_the_published_matrices():
    V, T, tokens = 5, 8, torch.tensor([[1, 2, 3, 1, 2, 4]])
    W_Q, W_K, W_V = handbuilt.induction_weights(V, T, c=3.0)
    assert W_Q.shape == W_K.shape == W_V.shape == (2 * V + T, V)
    _, cache = handbuilt.induction_model(V, T, sharpness=3.0).run_with_cache(tokens)
    x = cache["resid_pre", 1][0].numpy()
    pattern = softmax(np.where(np.tri(6), x @ W_Q @ (x @ W_K).T, -np.inf), axis=-1)
    np.testing.assert_allclose(cache["pattern", 1][0, 0], pattern, atol=1e-6)
    np.testing.assert_allclose(cache["z", 1][0, :, 0, :V], pattern @ x @ W_V, atol=1e-6)


def test_the_stream_is_three_one_hot_blocks():
    tokens = [3, 1, 4, 1]
    _, cache = handbuilt.induction_model(5, 4).run_with_cache(torch.tensor([tokens]))
    expected = np.hstack([np.eye(5)[tokens], np.eye(4), np.eye(5)[[3, 3, 1, 4]]])
    np.testing.assert_allclose(cache["resid_pre", 1][0], expected, atol=1e-6)


def test_the_kit_builds_a_model_from_rules():
    back_two = Head([Match("position", "position", 30 * np.eye(6, k=-2))], Copy("token", "token", gain=5))
    model = handbuilt.build({"token": 9, "position": 6}, [[back_two]])
    assert model(torch.tensor([[8, 7, 6, 5, 4, 3]])).argmax(-1)[0, 2:].tolist() == [8, 7, 6, 5]


@pytest.mark.parametrize(
    "head, message",
    [
        (Head(copies=Copy("token", "nowhere")), "no block 'nowhere'"),
        (Head(copies=Copy("token", "position")), "differ in width"),
        (Head([Match("token", "position", 1.0)]), "table of 9 by 6"),
    ],
)
def test_rules_that_do_not_fit_are_refused(head, message):
    with pytest.raises(circuits.CircuitsError, match=message):
        handbuilt.build({"token": 9, "position": 6}, [[head]])


@pytest.mark.parametrize("sizes", [(10**6, 10), (10, 10**6)])
def test_a_model_too_large_to_write_down_is_refused(sizes):
    with pytest.raises(circuits.CircuitsError, match="the limit is"):
        handbuilt.induction_model(*sizes)


def test_mlps_and_tables_compute_their_rule():
    """The logits are the token, its successor twice, and the previous token where the MLP's threshold lets it by."""
    blocks, tokens = {"token": 5, "position": 4, "previous": 5}, torch.tensor([[0, 3, 1, 4]])
    successor = Mlp(Copy("token", "token", 2 * np.roll(np.eye(5), 1, axis=1)))
    model = build(blocks, [[rules.previous_token(4), successor, Mlp(Copy("previous", "token", 8), threshold=0.25)]])
    own, after, before = (torch.eye(5)[ids] for ids in (tokens, (tokens + 1) % 5, tokens[:, [0, 0, 1, 2]]))
    assert torch.allclose(model(tokens), own + 2 * after + 6 * before, atol=1e-5)
    with pytest.raises(CircuitsError, match="a table of 5 by 4"):
        build(blocks, [[Head(), Mlp(Copy("token", "position", np.eye(5)))]])


def test_format_version_2_holds_mlps(request, tmp_path):
    model, tokens = circuits.load(request.config.rootpath / "tests/stored/model-v2"), torch.tensor([[0, 3, 1]])
    assert torch.allclose(model(tokens), torch.eye(4)[tokens] + 3 * torch.eye(4)[[0, 0, 3]], atol=1e-5)
    for own in (induction_model(4, 4), model):
        circuits.save(own, tmp_path, overwrite=True)
        assert json.loads((tmp_path / "circuits.json").read_text())["version"] == 3
        assert torch.equal(circuits.load(tmp_path)(tokens), own(tokens))
