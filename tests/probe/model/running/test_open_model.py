"""Several threads on one model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from families import tiny

import circuits

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")


@pytest.mark.parametrize("bridged", [True, False])
def test_threads_get_the_results_of_one(task, bridged):
    model = circuits.load(tiny("gpt2")).train() if bridged else tiny("gpt2")
    calls = [
        lambda: circuits.patch_heads(model, task).effects,
        lambda: circuits.patch_heads(model, task, "noise", top=12).estimates,
        lambda: circuits.patch_senders(model, task, "L2H0").effects,
        lambda: circuits.score_heads(model, n_sequences=2)["copying"],
    ]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        for found, alone in zip(pool.map(lambda call: call(), calls * 4), expected * 4, strict=True):
            np.testing.assert_array_equal(found, alone)
    assert model.training == bridged


def test_the_callers_own_pass_in_another_thread_is_not_patched(task):
    model, during = circuits.load(tiny("gpt2")), []
    expected, logits = circuits.patch_heads(model, task).effects, model(task.clean[:2])
    norm, owner = model.ln_final.original_component, threading.get_ident()
    own = norm.forward

    def interrupted(stream):
        if threading.get_ident() == owner:
            with ThreadPoolExecutor(1) as pool:
                during.append(pool.submit(model, task.clean[:2]).result())
        return own(stream)

    norm.forward = interrupted
    np.testing.assert_allclose(circuits.patch_heads(model, task).effects, expected, atol=1e-6)
    assert len(during) > 4 and all(torch.allclose(one, logits, atol=1e-5) for one in during)
