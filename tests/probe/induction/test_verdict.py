"""The verdict on known models, and each check on a case that it must fail."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import circuits
from circuits.handbuilt import Copy, Head, Match, build, induction_model, planted, rules
from circuits.probe.induction import check_runs, five_checks
from circuits.probe.induction.controls import draw_control_heads
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import Head as At
from circuits.probe.tasks.generated import repeated_sequences

V = T = 64
BLOCKS = {"token": V, "position": T, "previous": V}


def statuses(verdict):
    return {check.name: check.status for check in verdict.checks}


def probes_of(adapter):
    return repeated_sequences.draw_repeated(Vocabulary(adapter), np.random.default_rng(0), 8)


@pytest.mark.parametrize("sizes", [(64, 64), (8, 16), (12, 200), (300, 9)])
def test_the_toy_is_exactly_its_two_heads(sizes):
    found = circuits.confirm(induction_model(*sizes)).to_dict()
    assert (found["verdict"], found["route"]) == ("confirmed", "key")
    assert (found["previous_token_heads"], found["induction_heads"], found["suppressor_heads"]) == (
        ["L0H0"],
        ["L1H0"],
        [],
    )
    assert all(
        check["status"] == "pass" and check["low"] <= check["value"] <= check["high"] for check in found["checks"]
    )


def test_behaviour_fails_when_the_slot_is_not_written():
    model = induction_model()
    model.blocks[0].attn.W_O.detach().zero_()
    verdict = circuits.confirm(model)
    assert (verdict.verdict, verdict.route, statuses(verdict)["behaviour"]) == ("absent", None, "fail")


def test_necessity_fails_for_one_of_two_heads_that_back_each_other_up():
    model = build(BLOCKS, [[rules.previous_token(T)], [rules.induction(gain=10), rules.induction(gain=20)]])
    with open_model(model) as adapter:
        heads = (At(1, 0),)
        assert (
            five_checks.check_necessity(
                check_runs.resample(adapter, probes_of(adapter), heads, check_runs.head_ablations(heads, [])), heads, []
            ).status
            == "fail"
        )


def test_necessity_fails_when_the_controls_do_as_much_harm(toy):
    with open_model(toy) as adapter:
        heads, controls = (At(1, 0),), [(At(0, 0),)] * 10
        check = five_checks.check_necessity(
            check_runs.resample(adapter, probes_of(adapter), heads, check_runs.head_ablations(heads, controls)),
            heads,
            controls,
        )
    assert check.status == "fail" and check.low > 0.9


def test_sufficiency_fails_when_another_kind_of_head_must_clear_the_way():
    """A duplicate-token head that finds nothing copies the BOS, and that drowns out every other prediction."""
    blocks = {**BLOCKS, "found": V}
    model = build(
        blocks, [[rules.previous_token(T), rules.duplicate_token(T, Copy("token", "found"))], [rules.induction()]]
    )
    with torch.no_grad():
        model.W_U[V + T + V, 0] = 100
    verdict = circuits.confirm(model)
    assert (verdict.verdict, verdict.route) == ("unconfirmed", None)
    assert [name for name, status in statuses(verdict).items() if status == "fail"] == ["sufficiency"]


def test_composition_fails_when_the_path_is_indirect():
    relay = rules.offset(T, 0, Copy("staging", "previous"))
    model = build({**BLOCKS, "staging": V}, [[rules.previous_token(T, "staging")], [relay], [rules.induction()]])
    verdict = circuits.confirm(model, search=False)
    assert (verdict.verdict, verdict.previous_token_heads) == ("unconfirmed", ())
    assert [name for name, status in statuses(verdict).items() if status == "fail"] == ["composition"]


def test_composition_fails_on_the_wrong_route(toy):
    with open_model(toy) as adapter:
        senders, heads = (At(0, 0),), (At(1, 0),)
        outcome = check_runs.resample(adapter, probes_of(adapter), heads, check_runs.path_cuts(adapter, senders, heads))
    assert [five_checks.check_composition(into, senders, outcome).status for into in "kq"] == ["pass", "fail"]


def test_composition_fails_when_the_queries_need_the_same_heads_as_much():
    both = rules.offset(T, 0, Copy("token", "current"))
    reader = Head([Match("current", "previous", 20.0, not_at_start=True)], Copy("token", "token", 20))
    with open_model(build({**BLOCKS, "current": V}, [[rules.previous_token(T), both], [reader]])) as adapter:
        senders, heads = (At(0, 0), At(0, 1)), (At(1, 0),)
        outcome = check_runs.resample(adapter, probes_of(adapter), heads, check_runs.path_cuts(adapter, senders, heads))
    check = five_checks.check_composition("k", senders, outcome)
    assert check.status == "fail" and check.low > 0.9


def test_copying_fails_for_a_suppressor():
    with open_model(planted("negative").model) as adapter:
        check = five_checks.check_copying(adapter, probes_of(adapter), (At(1, 1),), ())
    assert check.status == "fail" and check.value == pytest.approx(-10 * 63 / 64, abs=1e-3)


def test_a_head_that_copies_through_a_later_layer_is_in_the_circuit():
    indirect = Head(rules.induction().looks, Copy("token", "staging"))
    relay = rules.offset(T, 0, Copy("staging", "token", 20))
    model = build({**BLOCKS, "staging": V}, [[rules.previous_token(T)], [indirect], [relay]])
    verdict = circuits.confirm(model, search=False)
    assert verdict.induction_heads == ("L1H0",)
    assert statuses(verdict)["copying"] == "fail"  # It writes nothing to the logits itself.


def test_previous_token_heads_that_back_each_other_up_are_both_found():
    model = build(BLOCKS, [[rules.previous_token(T)] * 2, [rules.induction()]])
    assert sorted(circuits.confirm(model).previous_token_heads) == ["L0H0", "L0H1"]


def test_what_cannot_be_measured_is_not_applicable():
    model = induction_model()
    model.add_hook("blocks.1.hook_resid_post", lambda value, hook: 2 * value)
    verdict = circuits.confirm(model)
    assert (verdict.verdict, verdict.route) == ("confirmed", None)
    assert statuses(verdict)["composition"] == "not_applicable" and "not a plain sum" in verdict.checks[3].summary


def test_the_same_seed_gives_the_same_numbers(trained, short_search):
    first, again, other = (circuits.confirm(trained.folder, seed=seed).to_dict() for seed in (3, 3, 4))
    assert first == again and first["checks"] != other["checks"]


def test_controls_are_other_heads_as_many_and_no_earlier(llama):
    with open_model(llama) as adapter:
        heads, spared = (At(1, 0), At(1, 1)), {At(1, 2)}
        sets = draw_control_heads(adapter, heads, spared, np.random.default_rng(0), 10)
    assert len(sets) == 10 and len(set(sets)) > 3
    assert all(len(set(drawn) - {*heads, *spared}) == 2 and min(drawn).layer >= 1 for drawn in sets)


@given(st.integers(7, 80), st.integers(7, 80), st.integers(0, 99))
def test_probes_fit_any_model_and_their_controls_differ(vocab, context, seed):
    class Fake:
        ordinary_ids, first_token = np.arange(1, vocab), 0

    Fake.context = context
    probes = repeated_sequences.draw_repeated(Fake, np.random.default_rng(seed), 6)
    n = probes.segment_length
    assert probes.tokens.shape[1] <= context and len(set((probes.second_start - probes.first_start).tolist())) > 1
    for row, (first, second) in enumerate(zip(probes.first_start, probes.second_start, strict=True)):
        tokens, unrepeated, donor = (
            ids[row, 1 : second + n].tolist() for ids in (probes.tokens, probes.unrepeated, probes.donor)
        )
        assert tokens[first - 1 :][:n] == tokens[-n:] == unrepeated[-n:]
        assert len(set(tokens)) == len(set(donor)) == len(tokens) - n and len(set(unrepeated)) == len(tokens)
        assert all(a != b for a, b in zip(tokens, donor, strict=True)) and donor.index(donor[-n]) != first - 1


def test_a_model_too_small_to_probe_is_refused():
    with pytest.raises(circuits.CircuitsError, match="context of 7"):
        circuits.confirm(induction_model(4, 64))
