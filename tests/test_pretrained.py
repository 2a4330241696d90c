"""Real models against published results: ARENA chapter 1.2, and Wang et al. 2022 for indirect objects."""

import argparse
from pathlib import Path

import numpy as np
import pytest

import circuits
from circuits.probe.discovery import model_graph
from circuits.probe.discovery.holdout import split_examples
from circuits.probe.engine import token_losses
from circuits.probe.engine.shortcut_check import shortcuts_allowed
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.running import kv_cache_chunks
from circuits.probe.model.running.open_model import open_model

pytestmark = pytest.mark.pretrained
INDUCTION = {"L5H1", "L5H5", "L6H9", "L7H2", "L7H10"}


@pytest.fixture(scope="module")
def gpt2():
    return circuits.load("gpt2")


@pytest.fixture(scope="module")
def report(gpt2):
    return circuits.report(gpt2)


def test_gpt2s_heads(report):
    scores = report.heads
    assert set(scores.heads("induction")[:5]) == INDUCTION and scores.heads("previous_token")[0] == "L4H11"
    assert {"L3H0", "L0H5", "L0H1"} <= set(scores.heads("duplicate_token")) and "L5H7" in scores.heads("sink")


def test_gpt2s_circuit(report, tmp_path):
    verdict = report.circuit
    assert (verdict.verdict, verdict.route, verdict.previous_token_heads[0]) == ("confirmed", "key", "L4H11")
    assert set(verdict.induction_heads[:5]) == INDUCTION and set(verdict.suppressor_heads) == {"L10H7", "L11H10"}
    assert report.save(tmp_path / "gpt2.html").stat().st_size < 10**7


def test_l4h11_leads_the_k_composition(gpt2, report):
    assert next(iter(circuits.composition(gpt2).senders(INDUCTION))) == "L4H11"
    assert report.circuit.weight_evidence["rank"] == 1


def test_gpt2s_keys_are_made_from_l4h11s_output(gpt2, report):
    main, other = (circuits.qk_table(gpt2, "L5H5", through=feeder) for feeder in ("L4H11", "L4H3"))
    assert main.top1 >= 0.95 and main.lead > 3 * other.lead
    assert circuits.qk_table(gpt2, "L5H3", through="L4H11").top1 < 0.05
    qk, ov = report.tables
    assert qk.through == "L4H11" and qk.head == ov.head and qk.head in INDUCTION and min(qk.top10, ov.top10) > 0.9


def test_gpt2s_copiers_and_suppressors(gpt2):
    copying = circuits.ov_copying(gpt2, n_tokens=500)
    assert copying.top1[9, 9] > 0.8 and copying.eigenvalues[9, 9] > 0.9
    for suppressor in ((10, 7), (11, 10)):
        assert copying.bottom10[suppressor] > 0.8 and copying.eigenvalues[suppressor] < -0.9
    assert circuits.ov_table(gpt2, "L11H10", embedding="raw").top1 > 0.8


@pytest.mark.parametrize(
    "name, head, feeder, other",
    [("EleutherAI/pythia-70m", "L3H6", "L2H1", "L2H3"), ("HuggingFaceTB/SmolLM2-135M", "L18H6", "L16H0", "L16H3")],
)
def test_rotary_models_have_the_same_diagonal(name, head, feeder, other):
    model = circuits.load(name)
    composed, control = (circuits.qk_table(model, head, through=each) for each in (feeder, other))
    assert composed.top10 > 0.9 > 0.2 > control.top10 and composed.lead > 0 > control.lead
    assert "distance of 20" in repr(composed)


def test_gpt2s_glitch_tokens_are_not_probed_with(gpt2):
    used = circuits.induction_task(gpt2, n_sequences=500).clean[:, 1:].unique().tolist()
    assert not set(used) & {*range(188, 198), *range(199, 220), 30897, 30898}


def test_the_example_shows_the_negative_and_s_inhibition_heads(gpt2, request):
    task = circuits.Task.from_prompts(gpt2, request.config.rootpath / "examples" / "ioi.csv")
    assert len(split_examples(task)[1]) >= 24  # So many pairs judge the README's circuit.
    ranked = list(circuits.patch_heads(gpt2, task.subset(range(12))).to_frame().sort_values("effect")["head"])
    assert ranked[:2] == ["L10H7", "L11H10"] and {"L7H3", "L7H9", "L8H6", "L8H10"} <= set(ranked[-8:])


def test_the_search_finds_the_induction_circuit_of_a_pretrained_model():
    """The heads are those whose attention scores stand out."""
    model = circuits.load("EleutherAI/pythia-70m")
    task = circuits.induction_task(model, n_sequences=32)
    circuit = circuits.discover(model, task, edges=200)
    assert {("L2H1", head, "k") for head in ("L3H1", "L3H5", "L3H6")} & set(circuit.at(40))
    assert circuit.faithfulness > 0.8 > 0.2 > circuit.conditions["random"]["faithfulness"]
    assert (
        circuit.kl < circuit.empty_kl / 4
        and circuit.cmd < 0.1
        and circuit.accuracy == pytest.approx(task.accuracy(model))
    )


def test_induction_heads_carry_in_context_learning():
    model = circuits.load("distilbert/distilgpt2")
    words = np.random.default_rng(0).permutation(
        [w for w in map(model.tokenizer.decode, range(3000, 3200)) if w[0] == " " and w[1:].isalpha()]
    )
    found = circuits.in_context_score(model, "".join(words[:50]) * 2, early=40, late=90)
    assert found.intact.value < -5 and found.without_heads.value - found.intact.value > 3
    assert found.random_heads.value == pytest.approx(found.intact.value, abs=1)


@pytest.mark.parametrize(
    "name, leader, induction",
    [
        ("distilbert/distilgpt2", "L2H11", {"L3H10", "L3H2"}),
        ("EleutherAI/pythia-70m", "L2H1", {"L3H6", "L3H5", "L3H1"}),
        ("HuggingFaceTB/SmolLM2-135M", "L16H0", {"L18H6", "L17H4"}),
    ],
)
def test_other_models_with_the_same_settings(name, leader, induction):
    verdict = circuits.confirm(name)
    assert (verdict.verdict, verdict.route, verdict.previous_token_heads[0]) == ("confirmed", "key", leader)
    assert induction <= set(verdict.induction_heads)


def test_a_missing_revision_is_never_the_final_model():
    with pytest.raises(circuits.CircuitsError, match="step7777777"):
        circuits.load("EleutherAI/pythia-70m", revision="step7777777")


def test_bfloat16_hides_pythias_effects_and_says_so():
    pairs = [dict(clean="The boy", corrupt="The boys", answer="is", wrong_answer="are")]
    model = circuits.load("EleutherAI/pythia-70m")
    task = circuits.Task.from_prompts(model, pairs)
    assert circuits.patch_heads(model, task).effects[5, 5] == pytest.approx(3.627, abs=0.02)
    with pytest.warns(circuits.CircuitsWarning, match="rounding in bfloat16 .* use float32"):
        circuits.patch_heads(circuits.load("EleutherAI/pythia-70m", dtype="bfloat16"), task)


def test_gpt2s_heads_differ_in_what_they_match(gpt2):
    rows = circuits.profile_heads(gpt2, ["L5H5", "L5H1", "L7H2", "L5H0"]).to_frame().set_index("head")
    assert list(rows["match_length"][:3]) == [1, 2, 4] and rows["loose"]["L5H5"] > 0.85 > 0.5 > rows["loose"]["L5H0"]


def test_gpt2s_heads_help_on_repeats_in_code(gpt2, report):
    """Six windows of 512 tokens, on which a separate implementation gives 52% and 0.39 nats."""
    heads = report.circuit.induction_heads
    repeat = circuits.study_text(gpt2, Path(argparse.__file__), heads, context=512, max_tokens=3066, draws=0).kinds[0]
    assert (repeat["share"], repeat["effect"]) == pytest.approx((0.52, 0.39), abs=0.04)


def test_gpt2s_tokens_are_shown_as_typed(gpt2):
    assert "".join(circuits.attention(gpt2, "L0H0", "It’s 東京 😀").tokens[1:]) == "It’s 東京 😀"  # noqa: RUF001


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        "distilbert/distilgpt2",
        "EleutherAI/pythia-70m",
        "HuggingFaceTB/SmolLM2-135M",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_no_trial_fails_on_a_real_models_rounding(name, dtype):
    with open_model(circuits.load(name, dtype=dtype)) as adapter:
        assert (
            kv_cache_chunks.can_chunk(adapter, 1000)
            and shortcuts_allowed(adapter)
            and token_losses._chunks_can_start_late(adapter)
        )
        assert (
            model_graph.why_edges_unsupported(adapter) is None
            and model_graph.can_slice_heads(adapter)
            and not adapter.slow_paths
        )
        assert adapter.bridge.to_tokens("A B")[0].tolist() == Vocabulary(adapter).encode("A B")
