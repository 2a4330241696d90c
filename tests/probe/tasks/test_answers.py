"""Sets, answers of several tokens, and where an answer joins its prompt."""

import numpy as np
import plain
import pytest
import torch
import transformers as tf
from families import tiny
from numpy.testing import assert_allclose
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import circuits
from circuits import CircuitsWarning, Task

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
ROWS = [
    dict(
        clean="A B gave to", corrupt="B A gave to", answer=["Mary", "John said", "John gave to"], wrong_answer="the A"
    ),
    dict(clean="C said", corrupt="B said", answer="Mary John", wrong_answer=["A", "B", "C NA"]),
    dict(clean="A C gave to", corrupt="C C gave to", answer="NA", wrong_answer="Mary"),
]
SETS = [
    row | dict(answer=["Mary", "John"][: index + 1], wrong_answer=["A", "B", "C"][index:])
    for index, row in enumerate(ROWS)
]
FORMULAS = {
    "logprob": lambda right, wrong: right,
    "logit_diff": lambda right, wrong: right - wrong,
    "prob_diff": lambda right, wrong: right.exp() - wrong.exp(),
}


@pytest.fixture(scope="module")
def model(worded):
    return circuits.load(worded)


def ids(model, text):
    return model.tokenizer(text).input_ids


def by_hand(model, row, metric, base, hooks_for=lambda tail: ()):
    """One whole run for each answer."""

    def total(answers):
        each = []
        for answer in [answers] if isinstance(answers, str) else answers:
            prompt, tokens = [0, *ids(model, row[base])], ids(model, f" {answer}")
            logits = model.run_with_hooks(torch.tensor([prompt + tokens[:-1]]), fwd_hooks=list(hooks_for(tokens[:-1])))
            each.append(logits[0, len(prompt) - 1 :].log_softmax(-1)[range(len(tokens)), tokens].sum())
        return torch.stack(each).logsumexp(0)

    return FORMULAS[metric](total(row["answer"]), total(row["wrong_answer"])).item()


def moved(model, row, share, columns=slice(None)):
    def hooks(tail):
        source = plain.activation(model, torch.tensor([[0, *ids(model, row["clean"]), *tail]]), plain.name("z", 1))
        mask = torch.zeros(source.shape[1:3])
        mask[columns, 2] = share
        return [(plain.name("z", 1), lambda z, hook: z.lerp(source, mask[..., None]))]

    return hooks


@pytest.mark.parametrize("metric", FORMULAS)
@pytest.mark.parametrize("rows", [ROWS, SETS, ROWS[2:]], ids=["several tokens", "sets", "one token"])
def test_a_sweep_and_its_estimates_equal_a_run_for_each_answer(model, metric, rows):
    found = circuits.patch_heads(model, Task.from_prompts(model, rows), top=12, metric=metric)
    assert_allclose(found.clean, [by_hand(model, row, metric, "clean") for row in rows], atol=1e-5)
    patched, up, down = (
        np.array([by_hand(model, row, metric, "corrupt", moved(model, row, share)) for row in rows])
        for share in (1, 0.05, -0.05)
    )
    assert_allclose(found.corrupt + found.per_example[1, 2], patched, atol=1e-5)
    assert found.estimates[1, 2] == pytest.approx((up - down).mean() / 0.1, rel=0.02, abs=1e-5)


def test_the_last_position_is_the_prompts_and_a_mean_is_over_prompts(model):
    task = Task.from_prompts(model, ROWS)
    found = circuits.ablate(model, task, "L1H2", direction="denoise", positions=-1)
    expected = [
        by_hand(model, row, "logit_diff", "corrupt", moved(model, row, 1, len(ids(model, row["clean"]))))
        for row in ROWS
    ]
    assert_allclose(found.corrupt + found.per_example, expected, atol=1e-5)

    z = [
        plain.activation(model, torch.tensor([[0, *ids(model, row["corrupt"])]]), plain.name("z", 1))[0] for row in ROWS
    ]
    hook = (
        plain.name("z", 1),
        lambda own, hook: plain.setter(plain.column(2), torch.cat(z).mean(0).expand_as(own))(own, hook),
    )
    found = circuits.ablate(model, task, "L1H2", method="mean")
    assert_allclose(
        found.clean + found.per_example,
        [by_hand(model, row, "logit_diff", "clean", lambda _: [hook]) for row in ROWS],
        atol=1e-5,
    )


def test_accuracy_is_whether_greedy_decoding_gives_some_right_answer(worded):
    model = circuits.load(worded)
    model.b_U.detach()[:15], model.b_U.detach()[27:] = -100, -100  # Only words with their space.
    first, second = model.generate(torch.tensor([[0, *ids(model, "A B")]]), 2, do_sample=False, verbose=False)[0, -2:]
    first, second = model.tokenizer.decode(first), model.tokenizer.decode(second)
    other = " A" if " A" not in (first, second) else " B"
    rows = [
        dict(clean="A B", corrupt="B B", answer=answer) for answer in ([other, first + second], first + other, [other])
    ]
    assert circuits.ablate(model, Task.from_prompts(model, rows), "L0H0", metric="accuracy").clean.tolist() == [1, 0, 0]


def test_attribution_weighs_a_set_by_probability_and_sums_over_tokens(model):
    row = dict(clean="A B", corrupt="B B", answer=["Mary", "John said"], wrong_answer="C")
    prompt, (mary, john, said, wrong) = [0, *ids(model, "A B")], ids(model, " Mary John said C")
    tokens = torch.tensor([[*prompt, john]])
    direct, logprobs = plain.direct(model, tokens, 1, 2)[0, -2:], model(tokens)[0, -2:].log_softmax(-1).detach()
    direct = direct - direct.mean(-1, keepdim=True)
    shares = torch.stack([logprobs[0, mary], logprobs[0, john] + logprobs[1, said]]).softmax(0)
    expected = shares[0] * direct[0, mary] + shares[1] * (direct[0, john] + direct[1, said]) - direct[0, wrong]
    assert circuits.logit_attribution(model, Task.from_prompts(model, [row])).logits[1, 2] == pytest.approx(
        expected.item(), abs=1e-4
    )


@pytest.fixture(scope="module")
def pieces():
    """A model with a SentencePiece tokenizer."""
    words = ["<s>", "<unk>", "▁", "▁Par", "▁Paris", "is", "▁is", "▁A", "▁B", "▁17", "45", "▁45", ".", "\n"]
    core = Tokenizer(models.Unigram([(word, -1.0) for word in words], unk_id=1))
    core.pre_tokenizer, core.decoder = (
        pre_tokenizers.Metaspace(prepend_scheme="first"),
        decoders.Metaspace(prepend_scheme="first"),
    )
    model = circuits.load(tiny("phi"))
    model.tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>")
    return model


def test_a_verbatim_continuation_is_no_new_word_and_shown_tokens_keep_their_spaces(pieces):
    for verbatim, answer in ((True, "is"), (False, " is")):
        (spelled,) = Task.from_prompts(
            pieces, [dict(clean="A Par", corrupt="B Par", answer="is")], verbatim=verbatim
        ).token_texts
        assert (spelled["clean"], spelled["answer"]) == (["<s>", " A", " Par"], [answer])


@pytest.mark.parametrize("favoured, expected", [("45", "45"), ("▁45", " 45")])
def test_after_a_digit_the_likelier_reading_is_taken_and_said(pieces, favoured, expected):
    rows = [dict(clean=f"A{end}", corrupt=f"B{end}", answer=answer) for end, answer in
            ((" 17", "45"), (" is 17", "45"), (" 17", " 45"), (" 17 ", "45"), (" is", "45"), ("\n", "45"))]  # fmt: skip
    pieces.b_U.detach().zero_()[pieces.tokenizer.convert_tokens_to_ids(favoured)] = 30
    with pytest.warns(CircuitsWarning, match=rf"after a digit \(2 of 6 rows\), .* as '{expected}'"):
        task = Task.from_prompts(pieces, rows)
    assert [row["answer"] for row in task.token_texts] == [[expected], [expected], [" 45"], [" 45"], [" 45"], ["45"]]
    assert "after a digit" in circuits.ablate(pieces, task, "L0H0").to_dict()["notes"][0]
