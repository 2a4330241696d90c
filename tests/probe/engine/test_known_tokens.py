"""Probes keep to the ids and the lengths that a model can handle. The models here are built to know certain ones."""

import json
import shlex

import numpy as np
import pytest
import torch
import transformers
from families import tiny

import circuits
from circuits import CircuitsError, handbuilt
from circuits.handbuilt import rules
from circuits.probe.engine.known_tokens import probe_vocabulary
from circuits.probe.model.running.open_model import open_model
from circuits.token_ranges import format_ranges, parse_ranges, ranges_in_python

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
SIZE = 96
KNOWN = [*range(40, 60), *range(70, 80)]


def knowing(ids, positions=48, prior=-8.0, sharpness=rules.SHARPNESS):
    """Return the toy with only these ids and positions. All other ids look alike to it, and have the logit `prior`."""
    model = handbuilt.induction_model(SIZE, 48, sharpness=sharpness)
    unknown = np.setdiff1d(np.arange(SIZE), ids)
    unembedding = model.unembed.original_component
    with torch.no_grad():
        W_E = model.embed.original_component.weight
        W_E[unknown] = W_E[0].clone()
        unembedding.weight[unknown] = 0
        unembedding.bias[unknown] = prior
        model.pos_embed.original_component.weight[positions:, 40] = 1000  # From there on it always predicts id 40.
    return model


def found(model, **given):
    with open_model(model) as adapter:
        return probe_vocabulary(adapter, **given)


@pytest.fixture(scope="module")
def student():
    return knowing(KNOWN, positions=16)


def test_a_model_is_confirmed_on_the_ids_and_lengths_that_it_knows(student):
    verdict = circuits.confirm(student, search=False)
    assert (verdict.verdict, verdict.induction_heads, verdict.checks[0].value) == ("confirmed", ("L1H0",), 1)
    assert (verdict.provenance["probe_tokens"], verdict.provenance["probe_context"]) == ("40-59,70-79", 16)
    assert "30 ids that the model knows" in verdict.notes[0] and "16 tokens" in verdict.notes[1]


def test_what_is_given_is_not_narrowed_and_absent_names_it(student, tmp_path):
    verdict = circuits.confirm(student, tokens=range(1, 30), context=48)
    assert verdict.verdict == "absent" and not verdict.notes
    assert verdict.summary.endswith("It was tested on the ids 1-29, in sequences of at most 48 tokens.")
    (tmp_path / "verdict.json").write_text(json.dumps(verdict.to_dict()))
    assert circuits.load_result(tmp_path / "verdict.json").summary == verdict.summary
    assert found(student, tokens=KNOWN).context == 16
    assert found(student, context=14).ordinary_ids.tolist() == KNOWN


def test_every_analysis_that_draws_tokens_keeps_to_them(student):
    task = circuits.induction_task(student)
    assert set(task.clean.unique().tolist()) <= {0, *KNOWN} and task.clean.shape[1] <= 16
    scores = circuits.score_heads(student)
    assert scores["induction"][1, 0] > 0.99 and len(scores.notes) == 2
    assert [row["accuracy"] for row in circuits.reach(student, [16]).lengths] == [1]
    assert circuits.discover(student).nodes == ("L0H0", "L1H0")
    assert circuits.profile_heads(student, "L1H0", n_sequences=4).heads[0]["match_length"] == 1
    assert set(map(int, circuits.attention(student, "L1H0").tokens)) <= {0, *KNOWN}


def test_a_model_and_its_untrained_start_are_compared_on_the_same_sequences(student):
    comparison = circuits.compare(knowing(range(SIZE), sharpness=0.001), student, search=False)
    assert comparison.verdicts == ("absent", "confirmed (by key)") and comparison.paired


def test_without_a_gap_in_the_prior_the_ids_are_those_that_it_predicts():
    assert found(knowing(KNOWN, prior=0.0)).ordinary_ids.tolist() == KNOWN


def test_a_model_without_induction_is_absent_on_the_ids_that_it_knows():
    verdict = circuits.confirm(knowing(KNOWN, sharpness=0.001))
    assert verdict.verdict == "absent" and verdict.summary.endswith("It was tested on the ids 40-59,70-79.")


def test_rare_ids_that_are_copied_stay():
    model = knowing(range(SIZE), positions=16)
    with torch.no_grad():
        model.unembed.original_component.weight.mul_(10)
        model.unembed.original_component.bias[50:] = -6
    vocabulary = found(model)
    assert len(vocabulary.ordinary_ids) == SIZE - 1 and vocabulary.context == 16


def test_a_first_token_that_breaks_the_model_is_replaced():
    model = knowing(range(SIZE))
    with torch.no_grad():
        model.embed.original_component.weight[0, :SIZE] = 50  # It matches every query.
    verdict = circuits.confirm(model, search=False)
    assert verdict.verdict == "confirmed" and verdict.provenance["first_token"]["id"] == SIZE - 1


def test_too_few_known_ids_are_an_error():
    with pytest.raises(CircuitsError, match="knows 4 tokens"):
        circuits.confirm(knowing([5, 6, 7, 8]))
    assert circuits.study_text(knowing([5, 6, 7, 8]), [5, 6, 7, 8] * 4, heads="L1H0", draws=1).heads == ("L1H0",)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_random_weights_are_not_narrowed(name):
    vocabulary = found(tiny(name))
    assert not vocabulary.settings and not vocabulary.notes


def test_copying_from_a_fixed_distance_is_no_success_on_short_sequences():
    blocks = {"token": 64, "position": 64}
    for distance in (4, 5, 6):
        head = rules.offset(64, distance, handbuilt.Copy("token", "token", gain=20))
        assert not found(handbuilt.build(blocks, [[head]])).settings


@pytest.mark.parametrize("tokens", [range(10, 30), np.arange(29, 9, -1), torch.arange(10, 30), {0, *range(10, 30)}])
def test_tokens_come_in_any_collection(toy, tokens):
    task = circuits.induction_task(toy, tokens=tokens, context=np.int64(20))
    assert task.clean.unique().tolist() == [0, *range(10, 30)] and task.clean.shape[1] <= 20


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tokens": range(10**15)}, "from 0 to 63, not 64"),
        ({"tokens": range(-1, 20)}, "not -1"),
        ({"tokens": np.arange(20.0)}, "whole number"),
        ({"tokens": list("abcdefgh")}, "whole number"),
        ({"tokens": "1-63"}, "flat list"),
        ({"tokens": 63}, "flat list"),
        ({"tokens": np.ones((4, 4), int)}, "flat list"),
        ({"tokens": [*range(20), 3]}, "repeats the ids 3"),
        ({"tokens": range(6)}, "tokens has 5"),
        ({"tokens": []}, "tokens has 0"),
        ({"context": 6}, "from 7 to 64"),
        ({"context": 65}, "from 7 to 64"),
        ({"context": 32.0}, "whole number"),
    ],
)
def test_bad_tokens_and_contexts_are_refused(toy, given, message):
    with pytest.raises(CircuitsError, match=message):
        circuits.confirm(toy, **given)


def test_options_that_would_be_ignored_are_refused(toy):
    with pytest.raises(CircuitsError, match="a text replaces"):
        circuits.score_heads(toy, text="some text", context=20)
    with pytest.raises(CircuitsError, match="need the model itself"):
        circuits.report(circuits.confirm(toy, search=False), context=20)


def test_ranges_of_ids():
    assert parse_ranges("7, 1-3") == [7, 1, 2, 3] and format_ranges([7, 1, 2, 3]) == "1-3,7"
    assert ranges_in_python("1-3,7") == "[*range(1, 4), 7]"
    for text in ("", "1,", "1.5", "-3", "9-2", "a-z", "0-99999999999", "9" * 5000):
        with pytest.raises(CircuitsError, match="--tokens"):
            parse_ranges(text)


def test_the_commands_take_them_and_a_report_repeats_them(cli, toy, tmp_path):
    flags = ["--tokens", "1-20,30", "--context", "18"]
    for command in (["confirm", "--no-search"], ["heads"], ["report", "--no-search", "-o", tmp_path / "page.html"]):
        result = cli.json(*command, "toy", "--sequences", 4, *flags)
        assert (result["provenance"]["probe_tokens"], result["provenance"]["probe_context"]) == ("1-20,30", 18)
    assert shlex.join(flags) in result["command"]
    given = {"tokens": [*range(1, 21), 30], "context": 18, "search": False}
    report = circuits.report(toy, **given)
    assert "context=18, tokens=[*range(1, 21), 30]" in report.command
    assert shlex.join(flags) in circuits.report(circuits.confirm(toy, **given)).command


@pytest.mark.parametrize(("size", "n_known"), [(512, 63), (128, 90)])
def test_tied_embeddings_in_which_unseen_ids_predict_each_other(size, n_known):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=size, n_positions=32, n_embd=32, n_layer=1, n_head=2, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(100):
        batch = torch.randint(1, n_known + 1, (8, 16))
        optimiser.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimiser.step()
    assert found(model).ordinary_ids.tolist() == list(range(1, n_known + 1))


@pytest.mark.slow
def test_a_model_trained_on_scattered_ids_and_short_sequences_without_bos():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    ids = np.arange(300, 500, 4)
    sizes = {"vocab_size": 512, "n_positions": 512, "n_embd": 64, "n_layer": 2, "n_head": 2, "n_inner": 64}
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, attn_implementation="eager")
    model = transformers.GPT2LMHeadModel(config)
    for embedding in (model.transformer.wte, model.transformer.wpe):
        torch.nn.init.normal_(embedding.weight, std=0.25)
    assert circuits.confirm(model).verdict == "absent"

    def draw_row():
        period, n_filler = rng.integers(4, 17), rng.integers(0, 4)
        shuffled = rng.permutation(ids)
        return [*shuffled[period : period + n_filler], *np.resize(shuffled[:period], 32 - n_filler)]

    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    accuracies = [0.0]
    while np.mean(accuracies[-20:]) < 0.93:
        assert len(accuracies) < 1500, "the model did not learn to repeat"
        batch = torch.tensor([draw_row() for _ in range(16)])
        output = model(batch, labels=batch, output_attentions=True)
        # A loss on two heads' attention makes the circuit form within these few steps.
        targets = (batch[:, :, None] == batch[:, None]).tril(-1).roll(1, -1)
        previous = output.attentions[0][:, 0].diagonal(-1, 1, 2)
        induction = (output.attentions[1][:, 0] * targets).sum(-1)[targets.any(-1)]
        optimiser.zero_grad()
        (output.loss - (previous + 1e-6).log().mean() - (induction + 1e-6).log().mean()).backward()
        optimiser.step()
        accuracies.append(float((output.logits[:, -9:-1].argmax(-1) == batch[:, -8:]).float().mean()))

    verdict = circuits.confirm(model, search=False)
    assert verdict.verdict == "confirmed" and verdict.checks[0].value > 0.8
    assert parse_ranges(verdict.provenance["probe_tokens"]) == ids.tolist()
    assert verdict.provenance["probe_context"] == 32
