"""Every family, against transformers' own outputs and a plain hook loop."""

from dataclasses import replace
from functools import cache

import numpy as np
import plain
import pytest
import torch
from families import tiny
from numpy.testing import assert_allclose

import circuits
from circuits.probe.attention.attention_sums import AttentionSums, Corpus
from circuits.probe.attention.head_scores import SEGMENT, SEQUENCES
from circuits.probe.engine.shortcut_check import shortcuts_allowed
from circuits.probe.induction.reach import measure_batch
from circuits.probe.model.anatomy import residual_sum
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.running.open_model import open_model
from circuits.probe.tasks.generated import repeated_sequences
from circuits.probe.tasks.generated.repeated_sequences import draw_far_apart

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")


def hook_names(bridge):
    return {alias: hook_point.name for alias, hook_point in bridge.hook_dict.items()}


def test_loading_keeps_the_function_and_leaves_the_callers_model_alone(family, task, tmp_path, monkeypatch):
    model, bridge = family
    assert_allclose(bridge(task.clean).detach(), model(task.clean).logits.detach(), atol=1e-4)
    model.save_pretrained(tmp_path)
    monkeypatch.delattr("transformer_lens.model_bridge.transformer_bridge.dir")  # Without `quick_bridges`.
    again = circuits.load(tmp_path)
    assert again.tokenizer is None and hook_names(again) == hook_names(bridge)
    assert torch.equal(again(task.clean), bridge(task.clean))


def test_the_shortcuts_are_in_use(family, task, runs):
    with open_model(family[1]) as adapter:
        assert residual_sum.measure_multipliers(adapter) and shortcuts_allowed(adapter)
        assert not adapter.has_user_forwards  # Or the checks would be made in every call.
    circuits.patch_senders(family[1], task, "L2H0", metric="logprob")
    runs.clear()
    circuits.patch_heads(family[1], task)
    assert [batch for batch, _ in runs] == [3, 3, 12, 12, 12]  # No run had to be done again without them.


def test_scores_are_transformers_own_attention(family, no_trials):
    model, bridge = family
    scores = circuits.score_heads(bridge)
    with open_model(bridge) as adapter:
        probes = repeated_sequences.draw_repeated(
            Vocabulary(adapter), repeated_sequences.random_generator(0, "score"), SEQUENCES, SEGMENT
        )
        patterns, nulls = (
            torch.stack(model(tokens, output_attentions=True).attentions, 1)
            for tokens in (probes.tokens, probes.unrepeated)
        )
    steps = torch.arange(probes.segment_length)
    far = np.array([layer.window.window is None for layer in adapter.layers])
    for column, source, shift in (
        ("induction", patterns, 1),
        ("duplicate_token", patterns, 0),
        ("induction_null", nulls, 1),
    ):
        each = [
            p[..., j + steps, i + steps + shift]
            for p, i, j in zip(source, probes.first_start, probes.second_start, strict=True)
        ]
        assert_allclose(scores[column][far], torch.cat(each, -1).mean(-1)[far], atol=1e-5)
        assert np.isnan(scores[column][~far]).all()
    previous = [p.diagonal(-1, -2, -1)[..., 1 : n - 1] for p, n in zip(patterns, probes.lengths, strict=True)]
    assert_allclose(scores["previous_token"], torch.cat(previous, -1).mean(-1), atol=1e-5)
    assert (scores["out_of_reach"] == ~far[:, None]).all()
    # The windows that the config names are the ones that the attention has.
    assert ((patterns[0, :, 0, 20, :13].sum(-1) > 0).numpy() == far).all()


@pytest.mark.parametrize(
    "site, direction, pairs",
    [("z", "denoise", True), ("z", "noise", False), ("q", "noise", True), ("k", "denoise", False),
     ("v", "denoise", True), ("resid", "denoise", True), ("mlp", "noise", True)],
)  # fmt: skip
def test_sweeps_equal_a_plain_loop(family, task, site, direction, pairs):
    task = task if pairs else replace(task, wrong_answers=None)
    expected = plain.sweep(family[1], task, site, direction)
    assert np.abs(expected).max() > 1e-3
    assert_allclose(circuits.patch_heads(family[1], task, direction, site=site).per_example, expected, atol=1e-4)


@pytest.mark.parametrize("into", "qkv")
def test_paths_equal_whole_runs(family, task, into):
    bridge = family[1]
    swept = circuits.patch_senders(bridge, task, "L2H1", into=into).per_example
    for sender in ((0, 3), (1, 0)):
        assert_allclose(swept[sender], plain.path(bridge, task, sender, (2, 1), into), atol=1e-4)
    assert np.abs(swept[:2]).max() > 1e-4 and np.isnan(swept[2]).all()


@cache
def in_float64(family_name):
    return circuits.load(tiny(family_name), dtype="float64")


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_gradient_estimates_are_the_slope_of_a_small_patch(family_name, task, direction):
    base, other = (task.corrupt, task.clean) if direction == "denoise" else (task.clean, task.corrupt)
    bridge = in_float64(family_name)
    source = plain.activation(bridge, other, plain.name("z", 1))

    def nudge(value, hook):
        return value + 1e-2 * (source - value) * (torch.arange(4) == 2)[:, None]

    def back(value, hook):
        return 2 * value - nudge(value, hook)

    up, down = (plain.effect(bridge, task, base, [(plain.name("z", 1), h)]).mean() for h in (nudge, back))
    estimate = circuits.patch_heads(bridge, task, direction, top=1).estimates[1, 2]
    assert estimate == pytest.approx((up - down) / 2e-2, rel=1e-2, abs=1e-4)


def test_attribution_is_what_the_head_adds_with_norms_frozen(family, task):
    bridge = family[1]
    found = circuits.logit_attribution(bridge, task).per_example
    for head in ((0, 2), (2, 1)):
        assert_allclose(found[head], plain.metric(plain.direct(bridge, task.clean, *head), task), atol=1e-4)


def test_chunks_give_what_the_whole_sequence_gives(family):
    with open_model(family[1]) as adapter:
        tokens, segment = draw_far_apart(Vocabulary(adapter), np.random.default_rng(0), 2, 60)
        corpus = Corpus(tokens, torch.arange(2)[:, None].expand(2, 60), tokens)
        whole, chunked = (AttentionSums(adapter, corpus).run(lambda n: None, True, size) for size in (60, 7))
        for statistic in ("induction", "previous_token", "sink", "broad", "copying"):
            assert_allclose(chunked.mean(statistic), whole.mean(statistic), atol=1e-4)
        for a, b in zip(
            *(measure_batch(adapter, tokens, segment, lambda n: None, size) for size in (60, 7)), strict=True
        ):
            assert_allclose(a, b, atol=1e-4)


def test_random_weights_have_no_circuit(family):
    verdict = circuits.confirm(family[1], n_sequences=8)
    assert (verdict.verdict, verdict.route, verdict.induction_heads) == ("absent", None, ())
    assert [check.status for check in verdict.checks] == ["fail", *["not_applicable"] * 4]


def test_a_stream_that_is_not_a_sum_gets_exact_sweeps_and_no_paths(task):
    bridge = circuits.load(tiny("opt", do_layer_norm_before=False, word_embed_proj_dim=16))
    assert_allclose(circuits.patch_heads(bridge, task).per_example, plain.sweep(bridge, task), atol=1e-4)
    assert np.isnan(circuits.score_heads(bridge)["copying"]).all()
    with pytest.raises(circuits.CircuitsError, match="not a plain sum"):
        circuits.patch_path(bridge, task, "L0H0", "L1H0")
