"""Every analysis that takes text, on token ids: against that text, and against transformers' own losses."""

import json

import numpy as np
import pytest
import torch
from families import reading, tiny, tokenizer_of, word_tokenizer

import circuits
from circuits import CircuitsError
from circuits.plots.label_text import last_characters

pytestmark = [
    pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning"),
    pytest.mark.usefixtures("no_trials", "short_search"),
]
TEXT = "A" + " B C Mary John gave" * 9


def mean_ablated_logits(model, text):
    with circuits.ablated(model, "L1H0", "mean", reference=text):
        return model("A B").tolist()


ANALYSES = {
    "score_heads": lambda model, text: circuits.score_heads(model, text=text).to_frame().to_json(),
    "in_context": lambda model, text: circuits.in_context_score(model, text, heads="1.0", early=5, late=20).to_dict(),
    "study_text": lambda model, text: circuits.study_text(model, text, "1.0", context=16, draws=1).to_dict(),
    "ablated": mean_ablated_logits,
}


def repeats(n_documents=4, period=12):
    """Documents of token 0 and then some distinct tokens twice."""
    rng = np.random.default_rng(0)
    return np.array([[0, *np.tile(1 + rng.permutation(40)[:period], 2)] for _ in range(n_documents)])


@pytest.fixture(scope="module")
def model(worded):
    return circuits.load(worded)


@pytest.mark.parametrize("name", ANALYSES)
def test_a_texts_ids_give_the_numbers_of_that_text(name, model):
    ids = word_tokenizer()(TEXT)["input_ids"]
    analysis = ANALYSES[name]
    assert analysis(model, ids) == analysis(model, torch.tensor([0, *ids])) == analysis(model, TEXT)
    assert analysis(model, [ids, ids[:26]]) == analysis(model, [TEXT, TEXT[:96]]) != analysis(model, TEXT)


def test_attention_adds_nothing_to_ids(model):
    found = circuits.attention(model, "L1H0", [[3, 16], [0, 3, 16], "A B"])
    short, with_bos, of_text = found.per_example["L1H0"]
    assert short.shape == (2, 2) and with_bos.tolist() == of_text.tolist()


def test_losses_without_a_tokenizer_are_those_of_transformers():
    neox = tiny("neox", num_hidden_layers=2)
    documents = [*repeats(3), repeats(1, period=20)[0, 1:]]  # The last has no token 0, and fills two windows.
    losses = []
    for ids in (*documents[:3], documents[3][:30], documents[3][30:]):
        ids = torch.tensor(ids)
        with torch.no_grad():
            losses.append(torch.nn.functional.cross_entropy(neox(ids[None]).logits[0, :-1], ids[1:], reduction="none"))

    study = circuits.study_text(neox, documents, "L1H0", context=30, draws=0)
    assert study.to_frame()["loss"].to_numpy() == pytest.approx(torch.cat(losses).numpy(), abs=1e-4)
    (row,) = (row for row in study.by_position if (row["kind"], row["first"]) == ("all", 5))
    assert row["loss"] == pytest.approx(float(torch.cat([loss[4:8] for loss in losses]).mean()), abs=1e-4)
    assert list(study.plot("position").data[0].y) == [row["loss"] for row in study.by_position if row["kind"] == "all"]

    score = circuits.in_context_score(neox, documents, heads="L1H0", early=4, late=24, span=2)
    expected = np.mean([float(loss[22:24].mean() - loss[2:4].mean()) for loss in losses[:4]])
    assert score.intact.value == pytest.approx(expected, abs=1e-4)


def test_the_toys_report_has_its_curve_and_legible_ids(toy, tmp_path):
    ids = repeats()
    report = circuits.report(toy, text=ids, n_sequences=4, early=10, late=24)
    assert report.in_context.intact.value < -2 and report.in_context.difference.value > 2
    passage = report.text.passages[0]
    quoted = ids[passage["window"], passage["position"] - 8 : passage["position"] + 1]
    assert (passage["before"] + passage["token"]).split() == [str(token) for token in quoted]
    assert " ".join(map(str, ids[0])) in report.save(tmp_path / "a.html").read_text()
    circuits.save_result(report, tmp_path / "a.json")
    assert circuits.load_result(tmp_path / "a.json").text.to_frame().equals(report.text.to_frame())
    assert (last_characters(" 101 102", 6), last_characters("3.14159", 3)) == (" 102", "159")


@pytest.mark.slow
def test_a_trained_model_has_its_curve(trained):
    model = circuits.load(trained.folder)
    report = circuits.report(model, text=repeats(8), n_sequences=8, early=10, late=24)
    assert report.in_context.intact.high < -1 and report.in_context.difference.low > 1
    curve = report.text.plot("position").data[0].y
    assert curve[-1] < curve[2] - 1


def test_a_short_context_says_which_positions_to_pass(toy):
    with pytest.raises(CircuitsError, match=r"past the context .* pass early=2, late=24 \(--early 2 --late 24\)"):
        circuits.in_context_score(toy, repeats())
    with pytest.raises(CircuitsError, match="longest document has 25 tokens.* pass early=2, late=24"):
        circuits.in_context_score(toy, repeats(), early=5, late=30)
    with pytest.raises(CircuitsError, match="early is 50.* pass early=2, late=24"):
        circuits.in_context_score(toy, repeats(), late=24)
    assert circuits.in_context_score(toy, repeats(), early=2, late=24).intact.value < 0


def test_prompts_of_ids_make_the_task_of_their_text(model, tmp_path):
    row = {"clean": "A B C", "corrupt": "A C C", "answer": "Mary", "word_idxs": {"B": 1}}
    expected = circuits.Task.from_prompts(model, [row])
    clean, corrupt, answer = expected.clean[0].tolist(), expected.corrupt[0].tolist(), int(expected.answers)
    for changes in (
        {"clean": clean[1:], "corrupt": np.array(corrupt[1:]).tolist()},
        {"clean": clean, "corrupt": corrupt, "answer": answer, "word_idxs": {"B": 2}},
        {"clean": [1, *clean[1:]], "corrupt": [1, *corrupt[1:]], "attention_mask": [0, 1, 1, 1]},
    ):
        (tmp_path / "a.json").write_text(json.dumps([row | changes]))
        for pairs in ([row | changes], tmp_path / "a.json"):
            task = circuits.Task.from_prompts(model, pairs)
            assert (task.provenance, task.named_spans) == (expected.provenance, expected.named_spans)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"clean": [0, 9999]}, "clean in row 1 holds 9999"),
        ({"corrupt": [0, -1]}, "corrupt in row 1 holds -1"),
        ({"answer": 9999}, "an answer in row 1 holds 9999"),
        ({"clean": [0, 1.5]}, "row 1: token ids must be whole numbers"),
        ({"clean": [0, 1, 2]}, "clean has 3 tokens and corrupt 2"),
        ({"corrupt": "A B"}, "only one of the prompts is token ids"),
        ({"answer": "B"}, "answer must be whole numbers"),
    ],
)
def test_bad_prompts_of_ids_are_refused(toy, changes, message):
    with pytest.raises(CircuitsError, match=message):
        circuits.Task.from_prompts(toy, [{"clean": [0, 1], "corrupt": [0, 2], "answer": 3} | changes])


def test_prompts_of_ids_are_not_compared_across_tokenizers(model):
    other = reading(tiny("gpt2"), tokenizer_of(["<s>", "<unk>", *(f"w{index}" for index in range(48))]))
    with pytest.raises(CircuitsError, match="token ids, and these tokenizers differ"):
        circuits.compare(model, other, [{"clean": [3, 4], "corrupt": [3, 5], "answer": 6}], n_sequences=4)


def test_a_word_may_be_several_ids(toy):
    pairs = [([1, 2], (3, 4)), (torch.tensor(5), 6), (7, np.array([8]))]
    assert circuits.profile_heads(toy, "L1H0", pairs=pairs, n_sequences=4).provenance["word_pairs"]["pairs"] == 3
    with pytest.raises(CircuitsError, match="holds True"):
        circuits.profile_heads(toy, "L1H0", pairs=[(True, 2), (3, 4)], n_sequences=4)


def test_commands_take_files_of_ids(cli, toy, tmp_path):
    path = tmp_path / "ids.txt"
    np.savetxt(path, repeats(), fmt="%d")
    expected = circuits.study_text(toy, repeats(), "L1H0").kinds[0]["effect"]
    assert cli.json("text", "toy", path, "--heads", "L1H0")["kinds"][0]["effect"] == expected > 2
    assert cli.json("heads", "toy", "--text", path)["heads"][-1]["label"] == "induction"
    assert "--early 2 --late 24" in cli.text(
        "report", "toy", "--text", path, "--sequences", 4, "-o", tmp_path / "a.html"
    )

    (tmp_path / "pairs.csv").write_text('clean,corrupt,answer\n0 5 7 3 5,"[0, 6, 8, 3, 5]",7\n')
    task = circuits.Task([[0, 5, 7, 3, 5]], [[0, 6, 8, 3, 5]], [-1], [[7]])
    found = cli.json("ablate", "toy", tmp_path / "pairs.csv", "L1H0")
    assert found["effect"] == circuits.ablate(toy, task, "L1H0").to_dict()["effect"] != 0
