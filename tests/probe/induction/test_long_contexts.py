import numpy as np
import plain
import pytest
import torch
from families import tiny, word_tokenizer

import circuits
from circuits import CircuitsError
from circuits.handbuilt import induction_model
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running import kv_cache_chunks
from circuits.probe.model.running.open_model import open_model


def test_a_blunt_toy_loses_attention_as_softmax_predicts():
    model = induction_model(300, 256)
    model.blocks[1].attn.W_Q.detach().mul_(4 / 20)
    for row in circuits.reach(model, [16, 256], n_sequences=2).lengths:
        segment = row["length"] - 1 - row["distance"]
        keys = np.arange(row["length"] - segment + min(2, segment // 4), row["length"])  # Position 0 is shut out.
        assert row["heads"]["L1H0"] == pytest.approx(circuits.limits.weight_for_gap(keys, 4).mean(), abs=2e-3)


def test_the_default_lengths_end_at_the_context(toy):
    rows = circuits.reach(toy).lengths
    assert [(row["length"], row["accuracy"]) for row in rows] == [(16, 1), (32, 1), (64, 1)]


def test_a_window_that_is_too_short_gives_no_score():
    near, far = circuits.reach(tiny("gpt_neo"), [12, 64]).to_dict()["lengths"]
    assert near["heads"]["L1H0"] > 0 and far["heads"]["L1H0"] is None and far["heads"]["L0H0"] > 0


def test_no_pattern_is_held_whole(tmp_path):
    tiny("llama", max_position_embeddings=700).save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    model, shapes = circuits.load(tmp_path), set()
    model.add_hook("blocks.2.attn.hook_pattern", lambda pattern, hook: shapes.add(pattern.shape[2:]))
    circuits.reach(model, [700], n_sequences=1)
    circuits.score_heads(model, text="A" + " B C" * 345)
    assert max(queries for queries, _ in shapes) == 256 and {(188, 700), (180, 692)} <= shapes


def test_longrope_is_not_chunked_across_its_change_of_frequencies():
    rope = dict(
        rope_type="longrope", short_factor=[1.0] * 4, long_factor=[4.0] * 4, original_max_position_embeddings=32
    )
    with open_model(tiny("llama", rope_parameters=rope | dict(rope_theta=1e4, factor=3.0))) as adapter:
        assert [len(list(kv_cache_chunks.chunks(adapter, length, 16))) for length in (32, 33)] == [2, 1]


def test_a_length_past_the_context_is_refused_before_it_runs(llama, monkeypatch):
    monkeypatch.delattr(Adapter, "run")
    with pytest.raises(CircuitsError, match="97 is past the context .* 96"):
        circuits.reach(llama, [16, 97])


def test_the_in_context_score_is_a_difference_of_losses(worded):
    model, rng = circuits.load(worded), np.random.default_rng(0)
    text = "".join(rng.choice([" A", " B", " C", " to"], 70))
    found = circuits.in_context_score(model, text, heads="L1H1", early=5, late=30, span=1)
    tokens = torch.nn.functional.pad(torch.tensor(model.tokenizer(text).input_ids[:60]).view(2, 30), (1, 0))

    def score(logits):
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none")
        return (loss[:, 29] - loss[:, 4]).mean().item()

    mean = plain.activation(model, tokens, plain.name("z", 1))[:, :30].mean((0, 1)).expand(2, 31, -1, -1)
    ablated = model.run_with_hooks(tokens, fwd_hooks=[(plain.name("z", 1), plain.setter(plain.column(1), mean))])
    assert (found.intact.value, found.without_heads.value) == pytest.approx(
        (score(model(tokens)), score(ablated)), abs=1e-4
    )
    assert found.difference.value == pytest.approx(score(ablated) - score(model(tokens)), abs=1e-4)
    assert circuits.in_context_score(model, text, heads="MLP1", early=5, late=30).random_difference.value != 0
    assert found.random_heads is not None and found.provenance["passages"] == 2
    with pytest.raises(CircuitsError, match="token 90 needs 91"):
        circuits.in_context_score(model, text, early=5, late=90)
