"""Users' tasks on real models: Wang et al. 2022, Hanna et al. 2023, and figures taken with plain hooks."""

import random
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import circuits

pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")]
EXAMPLES = Path(__file__).parents[1] / "examples"
MOVERS, INHIBITORS = ["L9H9", "L9H6", "L10H0"], ["L7H3", "L7H9", "L8H6", "L8H10"]
REST = "L10H7 L11H10 L5H5 L5H8 L5H9 L6H9 L0H1 L0H10 L3H0 L2H2 L4H11 L9H0 L9H7 L10H1 L10H2 L10H6 L10H10 L11H2 L11H9"


@pytest.fixture(scope="module")
def gpt2():
    return circuits.load("gpt2")


@pytest.fixture(scope="module")
def distil():
    return circuits.load("distilbert/distilgpt2")


@pytest.fixture(scope="module")
def ioi(gpt2):
    names = ["Mary", "John", "Tom", "Anna", "James", "Sarah", "Paul", "Kate", "David", "Laura", "Mark", "Alice"]
    template, rng, rows = "When {} and {} went to the store, {} gave a drink to", random.Random(0), []
    for index in range(16):
        taker, giver, *others = rng.sample(names, 5)
        clean = template.format(*(taker, giver)[:: 1 if index % 2 else -1], giver)
        rows.append({"clean": clean, "corrupt": template.format(*others), "answer": taker, "wrong_answer": giver})
    return circuits.Task.from_prompts(gpt2, rows)


def ranked(sweep):
    """The heads, which are all that the paper ranks."""
    return [name for name in sweep.to_frame().sort_values("effect")["head"] if name not in sweep.others]


def clean_score(model, row, metric):
    task = circuits.Task.from_prompts(model, [row])
    return float(circuits.ablate(model, task, "L0H0", metric=metric).clean[0])


def test_the_name_movers_write_to_the_logits(gpt2, ioi):
    order = ranked(circuits.patch_senders(gpt2, ioi, "logits"))
    assert (order[0], order[-1]) == ("L9H9", "L10H7") and set(MOVERS) <= set(order[:4])


def test_the_s_inhibition_heads_feed_their_queries(gpt2, ioi):
    sweep = circuits.patch_senders(gpt2, ioi, MOVERS, into="q", through_mlps=True, positions=-1)
    assert set(ranked(sweep)[:4]) == set(INHIBITORS)


def test_the_first_duplicate_token_heads_act_through_mlps(gpt2, ioi):
    direct, carried = (
        circuits.patch_path(gpt2, ioi, ["L0H1", "L0H10"], INHIBITORS, into="v", through_mlps=through).effect
        for through in (False, True)
    )
    assert direct == pytest.approx(-0.02, abs=0.03) and carried == pytest.approx(-0.2, abs=0.1)


def test_what_the_26_heads_keep(gpt2, ioi):
    circuit = {*MOVERS, *INHIBITORS, *REST.split()}
    outside = [name for layer in range(12) for head in range(12) if (name := f"L{layer}H{head}") not in circuit]
    kept = {}
    for method in ("position_mean", "resample", "mean"):
        found = circuits.ablate(gpt2, ioi, outside, method=method)
        kept[method] = 1 + found.effect / found.clean.mean()
    assert 0.83 <= kept["position_mean"] <= 0.89 and kept["mean"] == pytest.approx(-0.23, abs=0.15)
    assert kept["resample"] == pytest.approx(kept_under_plain_resampling(ioi, circuit), abs=1e-3)


@torch.no_grad()
def kept_under_plain_resampling(task, circuit):
    model, corrupt = AutoModelForCausalLM.from_pretrained("gpt2"), {}

    def difference(tokens):
        logits = model(tokens, logits_to_keep=1).logits[:, -1]
        return (logits.gather(1, task.answers) - logits.gather(1, task.wrong_answers)).mean().item()

    def hook(layer, _module, inputs):
        inside = torch.tensor([f"L{layer}H{head}" in circuit for head in range(12)]).repeat_interleave(64)
        return inputs[0].where(inside, corrupt.setdefault(layer, inputs[0]))

    clean = difference(task.clean)
    for layer, block in enumerate(model.transformer.h):
        block.attn.c_proj.register_forward_pre_hook(partial(hook, layer))
    difference(task.corrupt)
    return difference(task.clean) / clean


@pytest.mark.parametrize(("name", "metric"), [("greater-than.jsonl", "prob_diff"), ("agreement.csv", "logit_diff")])
def test_gpt2_does_the_example_tasks(gpt2, name, metric):
    found = circuits.ablate(gpt2, circuits.Task.from_prompts(gpt2, EXAMPLES / name), "MLP0", metric=metric)
    assert found.clean.mean() > 0.5 and found.corrupt.mean() < 0 and found.effect < 0


def test_a_pair_that_is_aligned_as_typed_is_used_as_typed(distil):
    row = {"clean": " Kabul, the capital of", "corrupt": " Paris, the capital of", "answer": "Afghanistan"}
    assert circuits.Task.from_prompts(distil, [row]).clean[0, 1:].tolist() == distil.tokenizer.encode(
        row["clean"], add_special_tokens=False
    )


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ("sun -> sun\nhat -> hat\nbox ->", "box", -3.190),
        ("self.name = name\nprint(self.", "name", -0.325),
        ("The war lasted from 1732 to 17", "45", -3.497),
        ("The Golden Gate Bridge is in", "San Francisco", -5.422),
    ],
)
def test_where_an_answer_joins_its_prompt(distil, prompt, answer, expected):
    found = clean_score(distil, {"clean": prompt, "corrupt": prompt, "answer": answer}, "logprob")
    assert found == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(("metric", "expected"), [("logit_diff", 1.926), ("prob_diff", 0.745)])
def test_sets_of_answers(distil, metric, expected):
    prompt, years = "The war lasted from 1732 to 17", [f"{year:02}" for year in range(100)]
    row = {"clean": prompt, "corrupt": prompt, "answer": years[33:], "wrong_answer": years[:33]}
    assert clean_score(distil, row, metric) == pytest.approx(expected, abs=2e-3)


def test_chat_prompts_go_through_the_template():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, plain = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    clean, corrupt = ([{"role": "user", "content": f"Name the capital of {land}."}] for land in ("France", "Italy"))
    tokens = tokenizer.apply_chat_template(clean, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        expected = plain(tokens).logits[0, -1].log_softmax(-1)[tokenizer.encode("The")[0]].item()
    found = clean_score(plain, {"clean": clean, "corrupt": corrupt, "answer": "The"}, "logprob")
    assert found == pytest.approx(expected, abs=2e-3)
