import copy
import json
import shutil
from functools import partial

import pandas as pd
import pytest
import torch
from analyses import TEXT
from families import byte_tokenizer, reading, tiny, tokenizer_of, word_tokenizer
from scipy import stats

import circuits
from circuits import CircuitsError
from circuits.handbuilt import Copy, Mlp, build, induction_model, planted, rules

pytestmark = [
    pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning"),
    pytest.mark.usefixtures("no_trials", "short_search"),
]


@pytest.fixture(scope="module")
def pair():
    """A model, and its fine-tune in one head of the last layer."""
    base = tiny("llama")
    tuned = copy.deepcopy(base)
    tuned.model.layers[2].self_attn.q_proj.weight.detach()[:8] *= 3
    return reading(base), reading(tuned)


def rows(comparison, section):
    frame = comparison.to_frame()
    return frame[frame["section"] == section].set_index(["name", "measure"])


def test_a_model_does_not_differ_from_itself():
    found = circuits.compare("toy", "toy", search=False)
    assert (
        found.paired and not found.to_frame()["change"].any() and "stays confirmed (by key), and 0 of" in found.summary
    )


def test_only_the_head_that_was_tuned_changes_though_the_tokenizer_has_another_bos(pair):
    tokenizer = word_tokenizer()
    tokenizer.add_special_tokens({"bos_token": " w3"})
    tuned = reading(copy.deepcopy(tiny("llama")), tokenizer)
    tuned.blocks[2].attn.W_Q.detach()[0].mul_(3)
    found = circuits.compare(pair[0], tuned, n_sequences=4)
    heads = rows(found, "heads").drop("copying", level="measure")
    assert found.paired and set(heads[heads["change"].abs() > 1e-6].index.get_level_values("name")) == {"L2H0"}
    apart = circuits.compare(circuits.score_heads(pair[0]), circuits.score_heads(tuned))
    assert not apart.paired and "not the same" in repr(apart) and "different first tokens" in repr(apart)
    assert "Both start with '<s>'" in repr(found)


def test_a_task_is_read_once_for_models_that_differ_only_in_their_bos(worded, cli, tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.add_special_tokens({"bos_token": " w3"})
    tokenizer.save_pretrained(other := shutil.copytree(worded, tmp_path / "other"))
    (pairs := tmp_path / "p.csv").write_text("clean,corrupt,next\nA B,A C,to\nB A,B C,the\nC A,C B,A\nA,A B,C\n")
    assert "--column" in cli.error("compare", worded, other, pairs)
    found = cli.json("compare", worded, other, pairs, "--column", "answer=next", "--skip-bad", "--metric", "kl")
    assert found["paired"] and not any(row["change"] for row in found["changes"]) and "Both start" in found["notes"][0]


def test_profiles_of_different_shapes_are_compared_by_role():
    toy, longer = planted("toy"), planted("order_2")
    a, b = (circuits.profile_heads(one.model, one.circuit["induction_heads"]) for one in (toy, longer))
    found = circuits.compare(a, b)
    changes = rows(found, "roles")["change"]
    assert found.by_role and [changes[f"heads that need a match of {n}", "count"] for n in (1, 2)] == [-1, 1]
    assert "heads that need a match of 2" in repr(found) and "without an interval, 2 changed" in found.summary


def test_results_without_a_circuit_or_heads(pair):
    a, b = map(circuits.discover, pair)
    assert not a.notes and rows(circuits.compare(a, b), "overall")["change"].iloc[0] == b.clean - a.clean
    empty = circuits.profile_heads(pair[0], n_sequences=4)
    with pytest.raises(CircuitsError, match="no numbers"):
        circuits.compare(empty, empty)


def test_other_options_are_pointed_out():
    quick = circuits.confirm(induction_model(), search=False)
    assert "different options: search" in repr(circuits.compare(quick, "toy"))
    assert "--no-search" in circuits.report(quick).command


def test_effects_have_the_paired_interval_also_from_files(pair, task, tmp_path):
    a, b = (circuits.patch_heads(one, task) for one in pair)
    found = circuits.compare(circuits.save_result(a, tmp_path / "a.json"), b)
    row = rows(found, "heads").loc["L2H0", "effect"]
    assert (row["low"], row["high"]) == pytest.approx(
        stats.ttest_rel(b.per_example[2, 0], a.per_example[2, 0]).confidence_interval()
    )
    pd.testing.assert_frame_equal(circuits.compare(*pair, task).to_frame(), found.to_frame())
    assert found.plot("effect").data[0].z[2, 0] == row["change"]


def test_pairing_finds_a_change_that_other_sequences_hide():
    models = induction_model(sharpness=4), induction_model(sharpness=4.01)
    paired, apart = (
        rows(
            circuits.compare(circuits.score_heads(models[0]), circuits.score_heads(models[1], seed=seed)), "heads"
        ).loc["L1H0", "induction"]
        for seed in (0, 1)
    )
    assert (
        paired["low"] > 0 and paired["clear"] and apart["high"] - apart["low"] > 10 * (paired["high"] - paired["low"])
    )


def test_checkpoints_show_the_circuit_forming(trained, cli, tmp_path):
    found = cli.json("compare", f"{trained.folder}@step0", trained.folder, "--no-search", "--csv", tmp_path / "c.csv")
    assert found["verdicts"] == ["absent", "confirmed (by key)"] and found["members"]["induction_heads"]["gained"] == [
        "L1H0"
    ]
    assert found["changes"][0]["low"] > 0.5 and len(pd.read_csv(tmp_path / "c.csv")) == len(found["changes"])
    (tmp_path / "v.json").write_text(json.dumps(cli.json("confirm", trained.folder, "--seed", 3, "--no-search")))
    shown = cli.text("compare", tmp_path / "v.json", f"{trained.folder}@step0")
    assert "lost L1H0" in shown and "paired on the same examples" in shown and "nan" not in shown


def test_models_of_different_shapes_are_compared_by_role():
    zoo = planted("zoo", disguise=1)
    found = circuits.compare("toy", zoo.model, search=False)
    assert found.by_role and set(found.to_frame()["section"]) == {"overall", "roles"} and not found.members
    best = rows(found, "roles").loc["best induction head", "induction"]
    assert [best["a_head"], best["b_head"]] == ["L1H0", *zoo.circuit["induction_heads"]]


def test_circuits_are_compared_by_their_edges():
    model = planted("backup").model
    halved = planted("backup").model
    a = circuits.discover(model)
    (used,) = (node for node in a.nodes if node.startswith("L1"))
    with torch.no_grad():
        halved.blocks[1].attn.W_O[int(used[-1])].zero_()
    found = circuits.compare(a, circuits.discover(halved))
    assert (
        found.paired
        and found.members["nodes"]["lost"] == [used]
        and f"{used} → logits" in found.members["edges"]["lost"]
    )
    assert rows(found, "roles").loc["previous-token → induction", "count"]["change"] == 0 and found.plot().data


@pytest.mark.parametrize(
    "analysis",
    [
        lambda model: circuits.study_text(model, TEXT, "L2H0", context=12, draws=0),
        lambda model: circuits.profile_heads(model, "L2H0", n_sequences=4),
        lambda model: circuits.reach(model, [16], n_sequences=2),
        lambda model: circuits.composition(model, "q") and circuits.ov_copying(model),
        lambda model: circuits.in_context_score(model, TEXT, heads="L2H0", early=5, late=12),
    ],
)
def test_other_results_are_compared_number_by_number(pair, analysis):
    a, b = map(analysis, pair)
    found = circuits.compare(a, b)
    frame = found.to_frame()
    assert list(frame["change"]) == pytest.approx(list(frame["b"] - frame["a"]), nan_ok=True) and found.plot().data
    assert found.paired == (found.compared == "TextStudy") and "nan" not in repr(found)


def test_what_cannot_be_compared(pair, task):
    sweep = circuits.patch_heads(pair[0], task)
    for other, message in (
        (circuits.score_heads(pair[0]), "different kinds"),
        (circuits.patch_heads(pair[0], task, metric="logprob"), "differ in their metric"),
        (pair[0], "with a saved verdict"),
    ):
        with pytest.raises(CircuitsError, match=message):
            circuits.compare(sweep, other)
    with pytest.raises(CircuitsError, match="tokenizers differ"):
        circuits.compare(pair[0], "toy", task)


def test_a_task_is_refused_if_one_of_its_ids_is_another_token_in_the_second_model(pair):
    words = word_tokenizer().convert_ids_to_tokens(range(50))
    words[3], words[4] = words[4], words[3]
    swapped = reading(tiny("llama"), tokenizer_of(words))
    assert circuits.compare(pair[0], swapped, circuits.Task([[0, 5, 6]], [[0, 7, 6]], [-1], [[8]])).changes
    with pytest.raises(CircuitsError, match="tokenizers differ"):
        circuits.compare(pair[0], swapped, circuits.Task([[0, 3, 6]], [[0, 7, 6]], [-1], [[8]]))


def test_the_figure_shows_what_changed_and_not_rounding():
    plants = planted("order_2"), planted("backup")
    before, after = (
        circuits.profile_heads(each.model, each.circuit["induction_heads"], n_sequences=8) for each in plants
    )
    axes = circuits.compare(before, after).plot().select_xaxes()
    assert [axis.title.text for axis in axes] == ["change in heads"]


def test_what_differs_beside_the_model_is_said(pair, task, worded_model):
    model, reader = pair[0], worded_model
    rows = [{"clean": "A B", "corrupt": "C B", "answer": " C"}] * 2
    texts = [circuits.study_text(reader, text, head, draws=0) for text, head in ((TEXT, "L2H0"), (TEXT[2:], "L2H1"))]
    for results, note in (
        ((circuits.ablate(model, task, "L2H0"), circuits.patch_path(model, task, "L0H1", "L2H0")), "interventions"),
        (
            (circuits.ablate(reader, circuits.Task.from_prompts(reader, rows, verbatim=one), "L2H0") for one in (0, 1)),
            "options: verbatim",
        ),
        ([circuits.ablate(model, task, "L2H0", metric=lambda logits, _: logits[:, 0, 0])] * 2, "without a name"),
        ((circuits.attention(reader, "L0H0", text) for text in ("A B C", "C B A")), "examples are not the same"),
        ([circuits.reach(model, [16], n_sequences=2)] * 2, "do not hold each example's values"),
        (texts, "options: heads"),
    ):
        assert note in " ".join(circuits.compare(*results).notes)
    assert circuits.compare(*texts).members["ablated_heads"] == {"lost": ["L2H0"], "gained": ["L2H1"], "kept": []}
    alone = circuits.Task(task.clean, task.corrupt, task.positions, task.answers)
    with pytest.raises(CircuitsError, match="differ in their baseline"):
        circuits.compare(*(circuits.logit_attribution(model, one) for one in (task, alone)))
    with pytest.raises(CircuitsError, match="a metric needs a task"):
        circuits.compare(*pair, metric="logprob")


def test_a_model_that_does_not_do_the_task_has_not_lost_its_edges(toy_circuit):
    found = circuits.compare(toy_circuit, circuits.discover(induction_model(sharpness=1e-3)))
    assert "from found to no_behaviour" in found.summary and "B does not do the task" in repr(found)
    assert [row["name"] for row in found.changes] == ["clean prompts", "corrupt prompts"] and not found.members


def test_another_width_is_another_shape():
    assert circuits.compare(*(circuits.score_heads(induction_model(size)) for size in (64, 65))).by_role


def test_the_options_recorded_are_those_that_ran(toy):
    saved = circuits.confirm(toy, seed=3, n_sequences=5, search=False)
    options = circuits.compare(saved, toy, seed=7, search=False).provenance["options"]
    assert (options["seed"], options["n_sequences"]) == (3, 5)


def test_the_in_context_scores_paired_differences_are_compared(pair):
    a, b = (circuits.in_context_score(one, TEXT, heads="L2H0", early=5, late=12) for one in pair)
    row = rows(circuits.compare(a, b), "overall").loc["difference", "score"]
    assert row["change"] == b.difference.value - a.difference.value


def test_what_was_measured_by_different_methods_has_no_difference(worded_model, task):
    model, text = worded_model, "A" + " B C" * 20

    def compared(analysis, *options):
        found = circuits.compare(*(analysis(**given) for given in options))
        return {row["measure"] for row in found.changes}, " ".join(found.notes)

    ablate, study = (
        partial(circuits.ablate, model, task, heads="L0H0"),
        partial(circuits.study_text, model, text, "L1H0"),
    )
    for other in ({"method": "zero"}, {"positions": -1}):
        measures, notes = compared(ablate, {}, other)
        assert measures == {"logit_diff"} and "different methods" in notes
    assert "effect" in compared(ablate, {}, {"heads": ["L1H1", "MLP0"]})[0]
    assert compared(study, {}, {"method": "zero"})[0] == {"loss"}
    first, again = ({"metric": lambda logits, _: logits[:, 0, 0]} for _ in range(2))
    assert "effect" in compared(ablate, first, again)[0]
    with pytest.raises(CircuitsError, match="code of the metric"):
        compared(ablate, first, {"metric": lambda logits, _: logits[:, 0, 1]})
    for analysis, other in (
        (study, {"context": 16}),
        (partial(circuits.score_heads, model), {"text": text}),
        (partial(circuits.in_context_score, model, text, heads="L1H0", early=5, late=20), {"late": 30}),
    ):
        with pytest.raises(CircuitsError, match="measured by different methods"):
            compared(analysis, {}, other)


def test_losses_under_different_tokenizers_are_not_compared(worded_model):
    models = worded_model, reading(tiny("gpt2", vocab_size=300), byte_tokenizer())
    with pytest.raises(CircuitsError, match="different methods: tokenizer"):
        circuits.compare(*(circuits.study_text(model, " A B A B", "L1H0", draws=0) for model in models))


def test_checks_along_relays_are_not_set_against_direct_ones(toy_verdict):
    blocks = {"token": 32, "position": 32, "previous": 32, "staging": 32}
    layers = [[rules.previous_token(32, "staging"), Mlp(Copy("staging", "previous"))], [rules.induction()]]
    found = circuits.compare(toy_verdict, circuits.confirm(build(blocks, layers)))
    checks = {row["name"] for row in found.changes if row["section"] == "overall"}
    assert checks == {"behaviour", "necessity", "sufficiency", "copying"} and "composition" in " ".join(found.notes)


def test_the_first_releases_mean_over_prompts_of_different_lengths_has_no_difference(worded):
    model = circuits.load(worded)
    rows = [{"clean": "A B" + " C" * count, "corrupt": "C B" + " C" * count, "answer": " A"} for count in (1, 1, 3)]
    task = circuits.Task.from_prompts(model, rows)
    earlier, now = (circuits.attention(model, "L0H0", task) for _ in range(2))
    assert circuits.compare(earlier, now).changes
    del earlier.provenance["slow_paths"]
    with pytest.raises(CircuitsError, match="alignment"):
        circuits.compare(earlier, now)


def test_a_report_stands_for_its_verdict(toy):
    verdict = circuits.confirm(toy, n_sequences=4, search=False)
    comparison = circuits.compare(circuits.report(verdict), verdict)
    assert comparison.compared == "Verdict" and comparison.names == ("toy (A)", "toy (B)")


def test_costs_are_named_by_their_model_and_training_runs_by_their_folder(trained):
    costs = [circuits.cost.estimate(name) for name in ("gpt2", "llama3-8b")]
    assert circuits.compare(*costs).names == (costs[0].model, costs[1].model)
    assert circuits.compare(trained, trained).names == (f"{trained.folder} (A)", f"{trained.folder} (B)")
