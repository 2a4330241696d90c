import itertools

import comparisons
import numpy as np
import pytest
import torch
from families import byte_tokenizer, reading, tiny, word_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from peak_memory import Peak
from reference import Reference
from scipy import stats

import circuits
from circuits import CircuitsError, CircuitsWarning, memory
from circuits.handbuilt import induction_model, planted
from circuits.probe.engine import token_losses
from circuits.probe.induction.token_repeats import TOKEN_KINDS, find_repeats
from circuits.probe.model.running.open_model import open_model

pytestmark = pytest.mark.usefixtures("no_trials")


def prose(count, seed=0):
    return "".join(np.random.default_rng(seed).choice([" A", " B", " C", " to", " the", " said", " Mary"], count))


@pytest.fixture(scope="module")
def model():
    return reading(tiny("llama", max_position_embeddings=700))


@pytest.fixture(scope="module")
def copier():
    return reading(induction_model(50, 64))


def test_every_family_equals_plain_hooks_and_resumes_in_chunks(bridge_and_reference):
    comparisons.text(*bridge_and_reference)
    with open_model(bridge_and_reference[0]) as adapter:
        assert token_losses._chunks_can_start_late(adapter)


def test_a_resumption_that_is_wrong_is_noticed_and_not_used(monkeypatch):
    model, start_at = tiny("llama"), token_losses.StartAt
    monkeypatch.setattr(token_losses, "StartAt", lambda layer, stream: start_at(layer, stream.flip(1)))
    comparisons.text(circuits.load(model), Reference(model), length=34)


@pytest.mark.parametrize("bos", [True, False])
def test_zeros_mlps_and_documents_of_several_lengths(bos):
    own = tiny("gpt2")
    model, documents = reading(own, word_tokenizer(bos)), [prose(count, count) for count in (9, 30, 1, 12)]
    study = circuits.study_text(model, iter(documents), "MLP1", "zero", context=20)
    frame, size = study.to_frame(), 20 - bos
    each = [model.tokenizer(text).input_ids for text in documents]
    windows = [torch.tensor([0] * bos + ids[at : at + size]) for ids in each for at in range(0, len(ids), size)]

    def losses():
        return torch.cat([-own(one[None]).logits[0, :-1].log_softmax(-1).gather(1, one[1:, None]) for one in windows])

    intact = losses()
    own.transformer.h[1].mlp.register_forward_hook(lambda *seen: 0 * seen[-1])
    comparisons.close(frame["effect"], (losses() - intact).detach().numpy()[:, 0])
    assert list(frame["token_id"]) == [token for one in windows for token in one[1:].tolist()]
    assert frame["document"].iloc[-1] == "text 4" and set(study.random_heads) <= {("MLP0",), ("MLP2",)}


@given(st.lists(st.integers(1, 3), min_size=1, max_size=25))
def test_kinds_distances_and_matches_follow_their_definitions(text):
    t = [0, *text]
    for i, found in enumerate(list(zip(*find_repeats(np.array(t)), strict=True))[1:]):
        same = [j for j in range(i) if t[j] == t[i]]
        right = [j for j in same if t[j + 1] == t[i + 1]]
        match = max(
            (k for j in right or same for k in range(1, j + 2) if t[j + 1 - k : j + 1] == t[i + 1 - k : i + 1]),
            default=0,
        )
        kind = "repeat" if right else "misleading" if same else "new"
        assert (list(TOKEN_KINDS)[found[0]], *found[1:]) == (kind, i - max(right or same, default=i), match)


def test_the_verdicts_head_helps_on_a_repeat_and_hurts_where_it_misleads(copier):
    study = circuits.study_text(copier, " the Mary gave to John said Mary gave C", method="zero")
    frame, (helps, *_) = study.to_frame(), study.passages
    assert study.heads == ("L1H0",) and list(frame["kind"][-3:]) == ["new", "repeat", "misleading"]
    # Without the head, the logits are 1 for the current token and 0 for 49 others. With it, the copy has 20.
    assert list(frame["effect"][-2:]) == pytest.approx([np.log(np.e + 49), np.log(np.e + 49) - 20], abs=1e-3)
    assert [helps[key] for key in ("token", "source", "source_before", "source_token")] == [
        " gave",
        3,
        " the Mary",
        " gave",
    ]
    assert (frame["source"].iloc[-1], frame["attention"].iloc[-1]) == (4, pytest.approx(1))
    assert all(one["source"] < one["position"] and one["effect"] < -10 for one in study.passages[1:])
    assert "no intervals" in repr(study) and "no other heads" in repr(study) and "nan" not in repr(study)


def test_the_tables_are_means_of_the_tokens_with_intervals_over_windows(model):
    study = circuits.study_text(model, prose(200), "L1H1", context=41)
    frame = study.to_frame()
    for name in ("distance", "match", "position"):
        rows = getattr(study, f"by_{name}")
        for row in rows:
            own = frame[frame[name].between(row["first"], row["last"]).fillna(False)]
            own = own if row["kind"] == "all" else own[own["kind"] == row["kind"]]
            means = own[["loss", "effect", "random_effect"]].mean()
            assert [row[key] for key in ("tokens", *means.index)] == pytest.approx([len(own), *means], abs=1e-5)
        assert sum(row["tokens"] for row in rows if row["kind"] == "repeat") == study.kinds[0]["tokens"] > 0
    assert {row["kind"]: row["share"] for row in study.kinds} == pytest.approx(dict(frame["kind"].value_counts() / 200))
    late = frame[frame["position"].between(17, 32)].groupby("window").mean(numeric_only=True)
    (row,) = (row for row in study.by_position if (row["kind"], row["first"]) == ("all", 17))
    paired = stats.ttest_rel(late["effect"], late["random_effect"]).confidence_interval()
    assert (row["excess_low"], row["excess_high"]) == pytest.approx(paired, abs=1e-5)
    assert study.passages[0]["effect"] == frame.dropna(subset="source")["effect"].max()


def test_a_model_without_induction_still_gets_its_losses():
    study = circuits.study_text(reading(planted("shortcut").model), prose(100))
    assert study.heads == study.passages == () and "no induction" in study.notes[0]
    assert all(row["effect"] is None and row["loss"] > 0 for row in study.to_dict()["kinds"])
    assert all(study.plot(kind).data for kind in ("kinds", "distance", "position", "passage"))


def test_an_endless_stream_is_read_up_to_max_tokens_or_the_memory(model, monkeypatch):
    study = circuits.study_text(model, itertools.repeat({"id": 1, "text": prose(30)}), "L1H1", max_tokens=70)
    assert (len(study.to_frame()), study.provenance["windows"]) == (70, 3) and "up to token 70" in study.notes[0]
    assert not circuits.study_text(model, [prose(35)] * 2, "L1H1", max_tokens=70).notes
    monkeypatch.setattr(memory, "free_bytes", lambda device: 10**7)
    with pytest.raises(CircuitsError, match="see max_tokens"):
        circuits.study_text(model, itertools.repeat(prose(5000)), "L1H1")


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_neither_logits_nor_patterns_are_held_for_a_whole_window_and_more_text_takes_no_more(family, monkeypatch):
    model, peaks = reading(tiny(family, vocab_size=20_000, max_position_embeddings=1200)), []
    monkeypatch.setattr(token_losses.memory_estimates, "CPU_BUDGET", 1)
    for windows in (1, 3):
        with Peak() as peak:
            circuits.study_text(model, prose(1199 * windows), "L1H1", context=1200, draws=0)
        peaks.append(peak.most)
    assert peaks[1] < 1.05 * peaks[0] and peaks[0] < 1200 * 20_000 * 4 / 2


def test_a_callers_hook_sees_whole_windows(model):
    def blind(value, hook):
        return value * (torch.arange(value.shape[1]) != 280)[:, None]

    with model.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", blind)]):
        hooked = circuits.study_text(model, prose(300), "L1H1", draws=0).to_frame()["loss"]
    changed = (hooked - circuits.study_text(model, prose(300), "L1H1", draws=0).to_frame()["loss"]).abs() > 1e-4
    assert changed.idxmax() == 280


def test_rounding_is_warned_of():
    model = tiny("llama")
    model.model.layers[1].self_attn.o_proj.weight.detach().mul_(1e-4)
    with pytest.warns(CircuitsWarning, match="rounding in bfloat16"):
        circuits.study_text(reading(circuits.load(model, dtype="bfloat16")), prose(50), "L1H1")


@pytest.mark.filterwarnings("ignore:clean and corrupt hardly differ")
@pytest.mark.parametrize("sentencepiece", [False, True])
def test_split_characters_are_shown_as_typed(sentencepiece):
    model, text = reading(tiny("gpt2", vocab_size=300), byte_tokenizer(sentencepiece)), " It’s 東京 😀 é \ufffd"  # noqa: RUF001
    study, looked = circuits.study_text(model, text, "L1H1", context=6), circuits.attention(model, "L1H1", text)
    assert "".join(study.to_frame()["token"]) == "".join(looked.tokens[1:]) == text
    assert ">…<" in "".join(looked.plot().layout.xaxis.labelalias.values())
    task = circuits.Task.from_prompts(model, [dict(clean=" a東", corrupt=" b東", answer="京")], verbatim=True)
    assert circuits.ablate(model, task, "L0H0").tokens[0]["answer"] == ["京", "", ""]
    assert circuits.attention(model, "L1H1", model.tokenizer("東").input_ids[-1:]).tokens == ("\\xb1",)


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(context=701), "from 2 to 700"),
        (dict(method="resample"), "mean, zero"),
        (dict(heads="L9H0"), "no head L9H0"),
        (dict(max_tokens=0), "max_tokens"),
        (dict(text=b"A B"), "bytes, which is not text"),
        (dict(text=[" ", None]), "is empty"),
        (dict(text="A \ud800"), "lone surrogate"),
        (dict(model=induction_model()), "no tokenizer"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(CircuitsError, match=message):
        circuits.study_text(**{"model": model, "text": "A B", **options})


def test_a_banned_token_in_the_text_is_refused():
    model = reading(induction_model(50, 64))
    model.b_U.detach()[model.tokenizer(" B").input_ids] = -torch.inf
    with pytest.raises(CircuitsError, match="bans a token of the text"):
        circuits.study_text(model, "A B", "L1H0")
