"""A row's numbers are those that it has alone, and a mean is over what belongs together."""

import numpy as np
import plain
import pytest
import torch
import transformers as tf
from families import GROUPED, randomised, reading
from numpy.testing import assert_allclose
from shrunk import shrunk

import circuits
from circuits import CircuitsError, CircuitsWarning, Task
from circuits.probe.engine.experiment import Outcome
from circuits.probe.engine.paired_runs import Measurement
from circuits.probe.patching import top_heads

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
ROWS = [
    dict(clean=f"{start} Mary gave to", corrupt=f"{start} John gave to", answer="Mary", wrong_answer="John")
    for start in ("A", "A B C", "B C", "C A", "A B C the")
]


@pytest.fixture(scope="module")
def model(worded):
    return circuits.load(worded)


def alone(model, analysis):
    return [analysis(Task.from_prompts(model, [row])) for row in ROWS]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("opening", ["", "<s>"])
def test_a_padded_batch_is_refused_without_its_mask_and_right_with_it(worded, side, opening):
    model, tokenizer = (
        circuits.load(worded),
        tf.AutoTokenizer.from_pretrained(worded, pad_token="<s>", padding_side=side),
    )
    clean, corrupt = (
        tokenizer([opening + row[name] for row in ROWS[:2]], padding=True, return_tensors="pt")
        for name in ("clean", "corrupt")
    )
    arguments = clean.input_ids, corrupt.input_ids, [-1], [[18]] * 2, [[19]] * 2
    padded = Task(*arguments)
    for refused in (
        lambda: circuits.ablate(model, padded, "L1H1"),
        lambda: circuits.attention(model, "L1H1", padded),
        lambda: circuits.discover(model, padded),
        lambda: circuits.ablated(model, "L1H1", "mean", reference=padded).__enter__(),
    ):
        with pytest.raises(CircuitsError, match=f"padded on the {side}.*attention_mask"):
            refused()
    found = circuits.ablate(model, Task(*arguments, attention_mask=clean.attention_mask), "L1H1")
    for row, value in zip(ROWS, found.clean, strict=False):
        logits = model(torch.tensor([tokenizer.encode(opening + row["clean"])]))[0, -1]
        assert value == pytest.approx((logits[18] - logits[19]).item(), abs=1e-4)


@pytest.mark.parametrize(
    "rows, side",
    [
        ([[0, 5, 6, 0], [0, 7, 8, 0]], "right"),  # As `pad_to_multiple_of` pads rows of one length.
        ([[0, 0, 5, 6], [0, 7, 8, 9]], "left"),
    ],
)
def test_padding_that_is_even_or_follows_the_bos_is_refused(llama, rows, side):
    with pytest.raises(CircuitsError, match=f"padded on the {side}"):
        circuits.ablate(llama, Task(rows, rows, [-1], [[1], [2]]), "L0H0")


def test_after_left_padding_an_intervention_counts_from_the_end(llama):
    tokens = torch.tensor([[4, 5, 6, 7], [0, 7, 8, 9]])
    task = Task(tokens, tokens.flip(0), [3], [[1], [2]], attention_mask=tokens > 0)
    with pytest.raises(CircuitsError, match="count from the end"):
        circuits.ablate(llama, task, "embed", method="zero", positions=[2])
    alone = Task(tokens[1:, 1:], tokens[1:, 1:], [-1], [[2]])
    found, expected = (circuits.ablate(llama, part, "embed", method="zero", positions=[-2]) for part in (task, alone))
    assert found.per_example[1] == pytest.approx(expected.per_example[0], abs=1e-4) != 0


def test_a_bos_in_every_row_is_no_padding_and_a_mask_checks_positions(llama):
    tokens = torch.tensor([[0, 5, 6, 0], [0, 7, 8, 0]])
    assert len(circuits.ablate(llama, Task(tokens, tokens, [2], [[1], [2]]), "L0H0").clean) == 2
    masked = Task(tokens, tokens, [2], [[1], [2]], attention_mask=[[1, 1, 1, 1], [0, 1, 1, 1]])
    assert masked.positions.tolist() == [[2], [1]] and masked.clean[1, :3].tolist() == [7, 8, 0]
    with pytest.raises(CircuitsError, match="row 1 lies in its padding"):
        Task(tokens, tokens, [0], [[1], [2]], attention_mask=[[1, 1, 1, 1], [0, 1, 1, 1]])


def test_under_longrope_no_row_or_document_depends_on_its_batch():
    rope = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 4, long_factor=[4.0] * 4)
    config = tf.Phi3Config(**GROUPED, original_max_position_embeddings=32, rope_parameters=rope)
    hf, texts = randomised(config), [" A B C" * 9 + " A B", " B C A" * 11 + " the said"]
    model = reading(hf)
    task = Task.from_prompts(model, [dict(clean=text, corrupt=" C" + text[2:], answer="to") for text in texts])
    assert (task.positions[:, 0] + 1).tolist() == [30, 36]
    rows = [task.clean[row, : length + 1][None] for row, length in enumerate(task.positions[:, 0])]
    with torch.no_grad():
        outputs = [hf(row, output_attentions=True) for row in rows]
    logprobs = [output.logits[0].log_softmax(-1) for output in outputs]
    expected = [values[-1, task.answers[0, 0]] for values in logprobs]
    assert_allclose(circuits.patch_heads(model, task).clean, expected, atol=1e-4)
    assert circuits.faithfulness(model, task, ["L0H0"]).clean == pytest.approx(np.mean(expected), abs=1e-4)
    assert_allclose(
        circuits.attention(model, "L1H1", task).per_example["L1H1"][0], outputs[0].attentions[1][0, 1], atol=1e-4
    )
    losses = torch.cat([-values[:-1].gather(1, row[0, 1:, None]) for values, row in zip(logprobs, rows, strict=True)])
    assert_allclose(circuits.study_text(model, texts, "L1H1", draws=0).to_frame()["loss"], losses[:, 0], atol=1e-4)


def test_under_a_hook_on_the_last_position_no_row_is_padded(worded):
    def doubled_last(value, hook):
        return torch.cat([value[:, :-1], 2 * value[:, -1:]], dim=1)

    model = circuits.load(worded)
    model.add_hook("blocks.1.hook_mlp_out", doubled_last)
    expected = alone(model, lambda task: plain.metric(model(task.clean), task).item())
    assert_allclose(circuits.ablate(model, Task.from_prompts(model, ROWS), "L0H0").clean, expected, atol=1e-4)


@pytest.mark.parametrize("site", ["resid", "mlp"])
@pytest.mark.parametrize("positions", [-1, [-3, -1], [1, -2]])
def test_a_given_position_is_one_column_wherever_it_lies(model, site, positions):
    def measured(task):
        sweep = circuits.patch_heads(model, task, site=site, positions=positions)
        return sweep, np.isfinite(sweep.effects[0])

    sweep, columns = measured(Task.from_prompts(model, ROWS))
    each = np.concatenate([row.per_example[:, kept] for row, kept in alone(model, measured)], axis=-1)
    assert columns.sum() == np.size(positions) and np.abs(each).max() > 0.01
    assert_allclose(sweep.per_example[:, columns], each, atol=1e-4)
    assert_allclose(sweep.recovered[:, columns], each.sum(-1) / (sweep.clean - sweep.corrupt).sum(), atol=1e-3)


def test_without_positions_only_rows_of_one_length_are_averaged(model, tmp_path):
    with pytest.warns(CircuitsWarning, match="2 of 5 that have 6 tokens"):
        sweep = circuits.patch_heads(model, Task.from_prompts(model, ROWS), site="resid")
    expected = circuits.patch_heads(model, Task.from_prompts(model, ROWS[2:4]), site="resid")
    for found in (sweep, circuits.load_result(circuits.save_result(sweep, tmp_path / "r.json"))):
        assert_allclose(found.effects[:, :6], expected.effects, atol=1e-4)
        assert_allclose(found.recovered[:, :6], expected.recovered, atol=1e-3)
        assert np.isnan(found.effects[:, 6:]).all() and "2 of 5" in found.plot().layout.xaxis.title.text


def test_a_position_that_a_row_lacks_is_refused(model):
    task = Task.from_prompts(model, ROWS)
    with pytest.raises(CircuitsError, match="outside the prompt of row 1"):
        circuits.ablate(model, task, "L0H0", positions=6)
    with pytest.raises(CircuitsError, match="two of these positions are the same in row 1"):
        circuits.patch_heads(model, task, site="resid", positions=[4, -1])


def summed_logprob(logits, task):
    return logits.log_softmax(-1).gather(-1, task.answers[..., None]).sum((1, 2))


def summed_difference(logits, task):
    return summed_logprob(logits, task) - logits.log_softmax(-1).gather(-1, task.wrong_answers[..., None]).sum((1, 2))


def test_a_metric_function_sees_every_token_of_an_answer(model):
    answers = [("the Mary", "the John"), ("A", "B"), ("A B C", "A B A")]
    rows = [row | dict(answer=right, wrong_answer=wrong) for row, (right, wrong) in zip(ROWS, answers, strict=False)]
    task = Task.from_prompts(model, rows)
    for function, name in ((summed_logprob, "logprob"), (summed_difference, "logit_diff")):
        found, expected = (circuits.patch_heads(model, task, top=3, metric=metric) for metric in (function, name))
        assert_allclose(found.per_example, expected.per_example, atol=1e-4)
        assert_allclose(found.estimates, expected.estimates, atol=1e-4)
        found, expected = (circuits.faithfulness(model, task, ["L0H0"], metric=metric) for metric in (function, name))
        assert found.faithfulness == pytest.approx(expected.faithfulness, abs=1e-3)

    apart = Task.from_prompts(model, [ROWS[0] | dict(answer="the Mary", wrong_answer="A John")])
    with pytest.raises(CircuitsError, match="needs wrong_answers"):
        circuits.ablate(model, apart, "L0H0", metric=summed_difference)


def test_a_metric_function_is_averaged_over_a_set(model):
    def clean(answer):
        task = Task.from_prompts(model, [ROWS[0] | dict(answer=answer)])
        return circuits.ablate(model, task, "L0H0", metric=summed_logprob).clean[0]

    assert clean(["A", "the B"]) == pytest.approx((clean("A") + clean("the B")) / 2, abs=1e-4)


@pytest.mark.parametrize("name", ["Olmo2", "Olmo3", "Olmoe", "MiniMaxM2", "FlexOlmo", "Qwen3", "Cohere"])
@pytest.mark.parametrize("site", "qk")
def test_a_head_that_writes_nothing_has_no_effect(name, site, task):
    model = shrunk(f"{name}ForCausalLM", num_hidden_layers=3)
    attention = model.model.layers[1].self_attn
    group = attention.num_key_value_groups if site == "k" else 1
    attention.o_proj.weight.detach()[:, : group * attention.head_dim] = 0
    for options in ({}, {"method": "zero"}, {"top": 99}):
        sweep = circuits.patch_heads(model, task, site=site, **options)
        assert abs(sweep.per_example[1, 0]).max() < 1e-4 < abs(sweep.per_example[1, 1]).max()
    assert abs(sweep.estimates[1, 0]) < 1e-6


@pytest.mark.parametrize("hidden, measured", [(None, 10), (11, 12), (30, 10)])
def test_the_screen_measures_more_heads_only_where_the_cut_off_is_in_doubt(hidden, measured):
    """Ten heads score 10, two 6 and the others 1. One measured head that doubles its score puts the two in doubt."""
    scores = np.array([[10.0] * 10 + [6] * 2 + [1] * 28])
    effects = scores[0].copy()
    if hidden:
        effects[hidden] = 12
    if hidden == 11:
        effects[0] = 20

    class Experiment:
        def run(self, patches):
            runs = {cell: Measurement(effects[[cell[1]]], None) for cell in patches}
            return Outcome(Measurement(np.zeros(1), None), np.zeros(1), runs)

    outcome = top_heads.patch_top_heads(Experiment(), dict.fromkeys(np.ndindex(scores.shape)), scores, 10)
    assert len(outcome.patched) == measured
