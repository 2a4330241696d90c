import json

import numpy as np
import pytest
import torch
import transformers as tf
from families import DENSE, GROUPED, randomised, reading, tiny
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from plain_tables import PlainTables
from reference import Reference

import circuits
from circuits import CircuitsError
from circuits.handbuilt import Copy, Head, Match, Mlp, build, induction_model, planted, rules
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.running.open_model import open_model
from circuits.probe.weights.token_circuits import rank_own_token

pytestmark = pytest.mark.usefixtures("no_trials")

TOKENS = [40, 3, 77, 12, 95]


def plain_tables(model, bridge):
    with open_model(bridge) as adapter:
        return PlainTables(Reference(model), Vocabulary(adapter).ordinary_ids.tolist())


def close(found, expected):
    assert_allclose(found.table, expected, atol=2e-3 * np.abs(expected).max())


def test_every_familys_tables_are_those_of_its_own_modules(family):
    model, bridge = family
    plain = plain_tables(model, bridge)
    close(circuits.ov_table(bridge, "L2H3", TOKENS), plain.ov(2, 3, TOKENS))
    close(circuits.qk_table(bridge, "L2H3", "L0H1", TOKENS, distance=5), plain.qk(2, 3, (0, 1), TOKENS, 5))


@pytest.mark.parametrize("through", [None, (1, 2)])
def test_rotary_positions_change_the_table_with_the_distance(through):
    model = tiny("neox")
    bridge = circuits.load(model)
    plain = plain_tables(model, bridge)
    near, default = (circuits.qk_table(bridge, "L2H0", through, TOKENS, distance=each) for each in (2, None))
    close(near, plain.qk(2, 0, through, TOKENS, 2))
    close(default, plain.qk(2, 0, through, TOKENS, 20))
    assert np.abs(near.table - default.table).max() > 0.05 * np.abs(near.table).max()
    assert default.provenance["distance"] == 20 and "distance of 20" in repr(default)


def test_a_norm_after_the_rotation_keeps_its_place():
    model = randomised(tf.HunYuanDenseV1Config(**GROUPED, head_dim=8))
    bridge = circuits.load(model)
    plain = PlainTables(Reference(model), plain_tables(model, bridge).vocabulary, to_scale=False)
    found, expected = circuits.qk_table(bridge, "L1H1", tokens=TOKENS, distance=3), plain.qk(1, 1, None, TOKENS, 3)
    close(found, expected * np.linalg.norm(found.table) / np.linalg.norm(expected))


def test_constants_on_the_stream_and_the_logits_count():
    sizes = dict(DENSE, num_key_value_heads=4, attention_multiplier=8**-0.5)
    scaled = tf.GraniteConfig(
        **sizes | dict(attention_multiplier=3 * 8**-0.5), residual_multiplier=0.5, logits_scaling=4
    )
    scaled, rescaled = randomised(scaled), randomised(tf.GraniteConfig(**sizes))
    with torch.no_grad():
        rescaled.lm_head.weight /= 4
        for layer in rescaled.model.layers:
            layer.self_attn.q_proj.weight *= 3
            layer.self_attn.o_proj.weight /= 2
            layer.mlp.down_proj.weight /= 2
    close(circuits.ov_table(scaled, "L1H1"), circuits.ov_table(rescaled, "L1H1").table)
    close(circuits.qk_table(scaled, "L2H0", "L1H1"), circuits.qk_table(rescaled, "L2H0", "L1H1").table)


def test_a_score_that_is_not_linear_is_refused(monkeypatch):
    monkeypatch.setattr("circuits.probe.model.anatomy.folding._qkv_norm_calls", lambda _: {})  # An unnoticed norm.
    with pytest.raises(CircuitsError, match="not linear in its query"):
        circuits.qk_table(tiny("qwen3"), "L1H0")


@pytest.mark.parametrize("sharpness", [20, 35])
def test_the_toys_tables_are_its_sharpness_and_gain_on_the_diagonal(sharpness):
    toy, centred_identity = induction_model(sharpness=sharpness), np.eye(63) - 1 / 63
    qk, ov = circuits.qk_table(toy, "L1H0", through="L0H0"), circuits.ov_table(toy, "L1H0")
    assert_allclose(qk.table, sharpness * centred_identity, atol=1e-4)
    assert_allclose(ov.table, 20 * centred_identity, atol=1e-4)
    assert (qk.top1, qk.top10, qk.bottom10, ov.top1) == (1, 1, 0, 1) and qk.lead == pytest.approx(sharpness, abs=1e-4)
    assert ov.summary.endswith("L1H0 copies.") and "attending to '1' raises '1' by 19.68" in repr(ov)

    direct = circuits.qk_table(toy, "L1H0")
    assert (direct.top1, direct.top10, direct.bottom10, direct.lead) == (0, 0, 0, 0) and "all zeros" in direct.summary


def test_disguised_decoys_are_told_from_the_circuit():
    unread = planted("unread", disguise=3)
    (head,) = unread.circuit["induction_heads"]
    leads = {name: circuits.qk_table(unread.model, head, through=name).lead for name in ("L0H0", "L0H1")}
    assert [name for name, lead in leads.items() if lead > 10] == unread.circuit["previous_token_heads"]
    assert min(leads.values()) < 1
    suppressor = circuits.ov_table(planted("negative").model, "L1H1")
    assert (suppressor.top10, suppressor.bottom10) == (0, 1) and "suppresses copies" in suppressor.summary


def test_heads_read_what_the_first_layer_made_of_a_token():
    blocks = {"token": 20, "position": 8, "made": 20}
    copier = Head(copies=Copy("made", "token", gain=5))
    model = build(blocks, [[rules.sink(8), Mlp(Copy("token", "made"))], [copier]])
    for embedding, share in (("effective", 1), ("raw", 0)):
        assert circuits.ov_table(model, "L1H0", embedding=embedding).top1 == share
        assert circuits.ov_copying(model, embedding=embedding).top1[1, 0] == share


def test_rows_are_the_attended_or_asking_token():
    successor = np.eye(10, k=1)
    head = Head([Match("token", "token", 3 * successor)], Copy("token", "token", 7 * successor))
    model = build({"token": 10, "position": 4}, [[head]])
    for table in (circuits.ov_table(model, "L0H0", [2, 3, 4]), circuits.qk_table(model, "L0H0", tokens=[2, 3, 4])):
        assert table.table[:2].argmax(1).tolist() == [1, 2]
        assert table.to_frame()["best_other"][:2].tolist() == ["3", "4"]


def test_ov_copying_has_the_figures_of_each_heads_table(llama):
    copying = circuits.ov_copying(llama)
    for layer, head in ((0, 1), (2, 2)):
        table = circuits.ov_table(llama, (layer, head))
        assert (copying.top1[layer, head], copying.bottom10[layer, head]) == (table.top1, table.bottom10)
    assert copying.to_dict()["heads"][1]["bottom10"] == copying.bottom10[0, 1] > 0


@given(st.integers(2, 30), st.integers(0, 1000))
def test_ranks_are_those_of_a_sort_in_which_ties_lose(size, seed):
    table = np.random.default_rng(seed).integers(0, 8, (size, size)).astype(float)
    expected = []
    for index, row in enumerate(table):
        descending = sorted(range(size), key=lambda column: (-row[column], column == index))
        ascending = sorted(range(size), key=lambda column: (row[column], column == index))
        lead = row[index] - np.delete(row, index).max()
        expected.append([descending[0] == index, index in descending[:10], index in ascending[:10], lead])
    assert_allclose(rank_own_token(torch.tensor(table)), np.mean(expected, axis=0))


def test_an_entry_does_not_depend_on_the_other_tokens():
    model = reading(tiny("gpt2"))
    whole = circuits.qk_table(model, "L2H1", "L1H0")
    ids = model.tokenizer.convert_tokens_to_ids([" Mary", " John"])
    indices = [whole.ids.tolist().index(token) for token in ids]
    for tokens in (ids, np.array(ids), torch.tensor(ids), iter(ids), [" Mary", " John"], " Mary John Mary"):
        part = circuits.qk_table(model, "L2H1", "L1H0", tokens)
        assert part.tokens == (" Mary", " John") and "top ten" not in part.summary
        close(part, whole.table[np.ix_(indices, indices)])
    first, second = (circuits.ov_table(model, "L0H0", 5, seed=seed).tokens for seed in (0, 1))
    assert len(first) == 5 and first != second


def test_sixteen_bits_give_nearly_the_same_table():
    full = circuits.qk_table(tiny("llama"), "L2H1", "L0H0").table
    half = circuits.qk_table(circuits.load(tiny("llama").bfloat16(), dtype="bfloat16"), "L2H1", "L0H0").table
    assert 0 < np.abs(half - full).max() < 0.05 * np.abs(full).max()


def test_an_ablated_feeder_writes_nothing(toy):
    with circuits.ablated(toy, "L0H0", "zero"):
        assert not circuits.qk_table(toy, "L1H0", "L0H0").table.any()


def test_the_default_distance_is_within_a_sliding_window():
    model = circuits.load(tiny("mistral"))
    assert circuits.qk_table(model, "L1H0").provenance["distance"] == 7
    assert circuits.qk_table(model, "L1H0", distance=0).table.any()
    with pytest.raises(CircuitsError, match="from 0 to 7"):
        circuits.qk_table(model, "L1H0", distance=8)


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(through="L1H0"), "in no earlier layer"),
        (dict(through="L0H9"), "there is no head L0H9"),
        (dict(tokens=[3, 3]), "different tokens, not 1"),
        (dict(tokens=[1, 50]), "from 0 to 49"),
        (dict(tokens=[1, 2.5]), "whole number"),
        (dict(tokens=[[1, 2]]), "whole number"),
        (dict(tokens=2.5), "ids, strings, a text or a number"),
        (dict(tokens=10**6), "from 2 to 5,000"),
        (dict(tokens=[1] * 5001), "at most 5,000"),
        (dict(tokens=[" A", " A B"]), r"' A B' is not one token, but \[' A', ' B'\]"),
        (dict(embedding="mlp"), "one of effective, raw"),
    ],
)
def test_bad_input_gets_a_true_message(worded_model, options, message):
    with pytest.raises(CircuitsError, match=message):
        circuits.qk_table(worded_model, "L1H0", **options)


def test_the_report_shows_its_main_pair(tmp_path):
    report = circuits.report(planted("unread").model, n_sequences=4, search=False)
    assert [(table.circuit, table.head, table.through) for table in report.tables] == [
        ("qk", "L1H0", "L0H0"),
        ("ov", "L1H0", None),
    ]
    page = report.save(tmp_path / "page.html").read_text()
    assert (
        'data-figure="qk_table"' in page and 'data-figure="ov_table"' in page and len(report.plot("tables").data) == 2
    )
    by_queries = circuits.report(planted("query_route").model, n_sequences=4, search=False)
    assert [table.circuit for table in by_queries.tables] == ["ov"]


def test_the_toy_command_puts_another_model_beside_it(cli, tmp_path):
    assert "QK circuit of L1H0 through L0H0 63 100% +20.0" in cli.text("toy")
    circuits.save(planted("backup").model, tmp_path / "other")
    tables = cli.json("toy", "--beside", tmp_path / "other", "--plot", tmp_path / "toy.html")["tables"]
    assert [table["top1"] for table in tables] == [1, 1, 1, 1]
    assert str(tmp_path) not in (tmp_path / "toy.html").read_text()
    (tmp_path / "table.json").write_text(json.dumps(tables[2]))
    assert circuits.load_result(tmp_path / "table.json").through == "L0H0"


def test_tables_are_compared_only_on_the_same_tokens(toy):
    sharp, blunt = (circuits.qk_table(model, "L1H0", "L0H0") for model in (toy, induction_model(sharpness=15)))
    changes = {row["measure"]: row["change"] for row in circuits.compare(sharp, blunt).to_dict()["changes"]}
    assert changes["lead"] == pytest.approx(-5, abs=1e-3)
    for other in (circuits.qk_table(toy, "L1H0", "L0H0", 10), circuits.ov_table(toy, "L1H0")):
        with pytest.raises(CircuitsError, match="tokens|circuit"):
            circuits.compare(sharp, other)
    with pytest.raises(CircuitsError, match="embedding"):
        circuits.compare(circuits.ov_copying(toy), circuits.ov_copying(toy, embedding="raw"))
