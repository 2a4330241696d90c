"""NaN is refused wherever it is, and a banned token is no damage."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from analyses import ANALYSES
from families import tiny

import circuits
from circuits import CircuitsError

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
PLACES = {
    "the embedding": lambda model: model.W_E[95],  # Of a token that no input holds.
    "the attention of layer 1": lambda model: model.blocks[1].attn.W_V[0, 0],
    "layer 2": lambda model: model.blocks[2].mlp.W_out[0],
    "the unembedding": lambda model: model.b_U,
    "the model": lambda model: model.ln_final.weight,
}


@pytest.mark.parametrize("place", PLACES)
def test_damaged_weights_are_refused(worded, task, place):
    model = circuits.load(worded)
    array = PLACES[place](model).detach().numpy()  # Torch does not see a write through NumPy.
    circuits.attention(model, "L0H0")  # That the weights were whole before must not be relied on.
    for value, analysis in product((torch.nan, torch.inf), ANALYSES.values()):
        array[0] = value
        with pytest.raises(CircuitsError, match=f"^{place} is not finite: the weights"):
            analysis(model, task)


def test_overflow_in_a_run_names_its_layer(worded, task):
    model = circuits.load(worded)
    model.blocks[1].attn.W_Q.detach().mul_(1e30)
    model.blocks[1].attn.W_K.detach().mul_(1e30)
    for name in sorted(set(ANALYSES) - {"text"}):
        with pytest.raises(CircuitsError, match="attention of layer 1 is not finite: the numbers overflow"):
            ANALYSES[name](model, task)


@pytest.mark.parametrize(
    "name", ["patch_heads", "top", "patch_path", "confirm", "reach", "in_context_score", "study_text"]
)
def test_a_logit_that_is_not_a_number_is_refused(worded, task, name):
    model = circuits.load(worded)
    model.add_hook("unembed.hook_out", lambda logits, hook: logits.index_fill(-1, torch.tensor(90), torch.nan))
    with pytest.raises(CircuitsError, match="a logit is not finite"):
        ANALYSES[name](model, task)


@pytest.mark.parametrize("value", [-torch.inf, -1e9, torch.finfo().min])
@pytest.mark.parametrize("by_hook", [False, True])
def test_banned_tokens_leave_the_toy_confirmed(value, by_hook, short_search):
    model, banned = circuits.handbuilt.induction_model(32, 32), torch.tensor([5, 9])
    if by_hook:
        model.add_hook("unembed.hook_out", lambda logits, hook: logits.index_fill(-1, banned, value))
    else:
        model.b_U.detach()[banned] = value
    verdict = circuits.confirm(model)
    assert (verdict.verdict, verdict.route) == ("confirmed", "key") and (by_hook or verdict.checks[0].value == 1)


def test_a_banned_token_adds_nothing_to_the_kl_and_is_refused_as_an_answer(task):
    nearly, banned = circuits.load(tiny("phi")), circuits.load(tiny("phi"))
    nearly.b_U.detach()[95], banned.b_U.detach()[95] = -200, -torch.inf
    expected, found = (circuits.patch_heads(model, task, top=12, metric="kl") for model in (nearly, banned))
    np.testing.assert_allclose([found.effects, found.estimates], [expected.effects, expected.estimates], atol=1e-5)
    with pytest.raises(CircuitsError, match="infinite, as when the model bans an answer, for row 1"):
        circuits.patch_heads(banned, replace(task, answers=[[1, 2], [3, 95], [4, 5]]))
