import json
import shutil

import numpy as np
import plain
import pytest
import safetensors.torch
import torch
import transformers as tf
from families import tiny, word_tokenizer

import circuits
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.loading.devices import parse_device
from circuits.probe.model.running.open_model import open_model


def vocabulary(model):
    with open_model(model) as adapter:
        found = Vocabulary(adapter)
        assert len(found.ordinary_ids)
        return found


@pytest.mark.parametrize(
    "bos, adds_bos, expected",
    [(True, True, ("<s>", "A", " B")), (True, False, ("<s>", "A", " B")), (False, False, ("A", " B"))],
)
def test_exactly_one_bos_or_none(tmp_path, bos, adds_bos, expected):
    tiny("llama").save_pretrained(tmp_path)
    word_tokenizer(bos, adds_bos).save_pretrained(tmp_path)
    seen = circuits.attention(tmp_path, "L0H0", "A B")
    assert seen.tokens == expected and seen.provenance["first_token"]["text"] == expected[0]


def test_a_typed_bos_is_not_doubled(worded):
    assert circuits.attention(worded, "L0H0", "<s>A B").tokens == ("<s>", "A", " B")


def test_probes_use_only_real_ordinary_tokens(worded):
    assert vocabulary(worded).ordinary_ids.tolist() == list(range(2, 50))


def test_without_a_tokenizer_ids_come_from_the_config():
    found = vocabulary(tiny("llama", bos_token_id=5, eos_token_id=[6, 7], pad_token_id=None))
    assert found.first_token == 5 and set(range(96)) - set(found.ordinary_ids) == {5, 6, 7}
    assert vocabulary(tiny("gpt2", bos_token_id=50256)).first_token == 0


def test_never_trained_tokens_are_left_out():
    model = tiny("gpt2")
    model.get_input_embeddings().weight.detach()[40:44] *= 0.05
    assert set(range(96)) - set(vocabulary(model).ordinary_ids) == {0, 40, 41, 42, 43}


def test_half_precision_loads_as_float32_unless_asked(tmp_path):
    model = tiny("llama").half()
    model.save_pretrained(tmp_path)
    assert circuits.load(tmp_path).W_E.dtype == circuits.load(model).W_E.dtype == torch.float32
    half = circuits.load(tmp_path, dtype="bf16")
    assert half.W_E.dtype == torch.bfloat16 and model.dtype == torch.float16
    tokens = torch.arange(1, 12)[None]
    expected = model.float()(tokens, output_attentions=True).attentions[1][0, 2].detach()
    assert circuits.attention(half, "L1H2", tokens).patterns["L1H2"] == pytest.approx(expected, abs=0.05)


def test_mps_is_never_chosen_and_warns_when_asked_for(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert parse_device(None).type == "cpu"
    with pytest.warns(circuits.CircuitsWarning, match="MPS is untested"):
        assert parse_device("mps").type == "mps"


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_callers_model_is_as_it_was(family, task, tmp_path):
    model = tiny(family).train()
    model.set_attn_implementation("sdpa")
    keys, logits = list(model.state_dict()), model.eval()(task.clean).logits
    circuits.confirm(model, n_sequences=4)
    circuits.load(model).W_E.detach().zero_()
    model.save_pretrained(tmp_path)
    assert list(model.state_dict()) == keys and model.config._attn_implementation == "sdpa"
    assert torch.equal(model(task.clean).logits, logits)


def test_a_bridge_from_the_librarys_own_loader_works_in_train_mode(worded, task):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(str(worded), device="cpu").train()
    expected = circuits.score_heads(worded)["induction"]
    assert circuits.score_heads(bridge)["induction"] == pytest.approx(expected, abs=1e-6) and bridge.training
    with open_model(bridge) as adapter:
        assert not adapter.has_user_hooks


def drop_weight(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights["transformer.h.1.mlp.c_fc.weight"]
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(weights, {"format": "pt"}))


def resize(folder):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | {"n_inner": 7}))


@pytest.mark.parametrize(
    "damage, message",
    [
        (drop_weight, "lacks 1 of the weights .* transformer.h.1.mlp.c_fc.weight"),
        (resize, "lacks 9 of the weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot load"),
        (lambda folder: (folder / "model.safetensors").unlink(), "cannot load"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "cannot load"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
    ],
)
def test_a_broken_folder_is_one_line(worded, tmp_path, damage, message):
    damage(shutil.copytree(worded, tmp_path / "model"))
    with pytest.raises(circuits.CircuitsError, match=message) as caught:
        circuits.load(tmp_path / "model")
    assert "\n" not in str(caught.value)


def test_a_model_that_the_bridge_computes_differently_is_refused():
    with pytest.raises(circuits.CircuitsError, match="does not reproduce"):
        circuits.load(tiny("gpt2", scale_attn_weights=False))


def test_a_revision_is_never_ignored(worded, trained, toy):
    for model in (worded, trained.folder, "toy", toy):
        with pytest.raises(circuits.CircuitsError, match=r"revision|no checkpoint 'step7'"):
            circuits.load(model, revision="step7")


@pytest.mark.parametrize(
    "config, message",
    [
        (tf.BertConfig(), "is an encoder "),
        (tf.T5Config(), "is an encoder-decoder"),
        (tf.MambaConfig(), "no attention"),
        (tf.ViTConfig(), "no language model"),
    ],
)
def test_other_kinds_of_model_are_named(config, message, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(circuits.CircuitsError, match=message):
        circuits.load(tmp_path)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu(family, task):
    gpu = circuits.load(family[0], device="cuda")
    for measure in (
        lambda model: circuits.score_heads(model)["copying"],
        lambda model: circuits.patch_heads(model, task).effects,
        lambda model: circuits.patch_senders(model, task, "L2H0").effects[:2],
        lambda model: circuits.faithfulness(model, task, ["L0H1", "L1H2"]).kl,
        lambda model: circuits.discover(model, task, edges=8, metric="kl").kl,
    ):
        assert measure(gpu) == pytest.approx(measure(family[1]), abs=1e-3)


def test_bfloat16_gives_float32s_answers_up_to_its_rounding(trained):
    full, half = (circuits.load(trained.folder, dtype=dtype) for dtype in ("float32", "bfloat16"))
    task = circuits.induction_task(full)
    exact, rounded = (circuits.patch_heads(model, task).effects for model in (full, half))
    assert exact.max() > 3 and 1e-5 < np.abs(rounded - exact).max() < 0.05
    # The model rounds, and we add no rounding of our own.
    own = plain.metric(half(task.corrupt).detach().double(), task)
    assert circuits.patch_heads(half, task).corrupt == pytest.approx(own, abs=1e-3)
    exact, rounded = circuits.confirm(full), circuits.confirm(half)
    assert (rounded.verdict, rounded.induction_heads, rounded.previous_token_heads) == (
        "confirmed",
        ("L1H0",),
        ("L0H0",),
    )
    assert [check.value for check in rounded.checks] == pytest.approx([check.value for check in exact.checks], rel=0.03)
    assert rounded.scores["induction"] == pytest.approx(exact.scores["induction"], abs=0.01)
    assert rounded.provenance["dtype"] == "bfloat16"
