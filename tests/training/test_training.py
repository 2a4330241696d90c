import json
import shutil
import signal

import numpy as np
import pytest
import torch
from families import tiny

import circuits
from circuits import CircuitsError
from circuits.store import disk, formats, saved_models
from circuits.training import data


def test_a_circuit_forms_suddenly_and_in_context_learning_with_it(trained):
    history = trained.to_frame().set_index("step")
    before, after = history.loc[: trained.change_step - 60].iloc[-1], history.loc[trained.change_step + 60 :].iloc[0]
    assert max(before.accuracy, before.induction) < 0.15 and min(after.accuracy, after.induction) > 0.75
    assert before.in_context > -0.5 > -2 > after.in_context
    verdict = circuits.confirm(trained.folder)
    assert (verdict.route, verdict.previous_token_heads, verdict.induction_heads) == ("key", ("L0H0",), ("L1H0",))


def test_one_layer_does_not_learn_it(tmp_path):
    assert circuits.train(tmp_path, layers=1, steps=500).change_step is None
    assert circuits.confirm(tmp_path).verdict == "absent"


def test_a_fixed_period_teaches_a_shortcut(tmp_path):
    assert circuits.train(tmp_path, period=20, steps=160).history[-1]["accuracy"] > 0.95
    assert circuits.confirm(tmp_path).verdict == "absent"


def test_what_counts_as_predictable_follows_from_the_plain_rule():
    tokens, predictable = data.sample_batch(np.random.default_rng(0), 20, None)
    for row, position in predictable.nonzero().tolist():
        first = tokens[row].tolist().index(tokens[row, position])
        assert first < position and tokens[row, first + 1] == tokens[row, position + 1]
    assert predictable.sum() > 300


def test_ctrl_c_keeps_what_was_trained(tmp_path, monkeypatch, cli):
    whole, calls, batch = circuits.train(tmp_path / "whole", steps=3), [], data.sample_batch

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return batch(*arguments)

    write = saved_models.write
    monkeypatch.setattr(data, "sample_batch", interrupted)
    monkeypatch.setattr(
        saved_models, "write", lambda *given, **more: signal.raise_signal(signal.SIGINT) or write(*given, **more)
    )
    code, out, _ = cli.run("train", "-o", tmp_path / "cut", "--json")
    assert code == 130 and json.loads(out)["interrupted"] and json.loads(out)["history"][-1] == whole.history[-1]
    assert torch.equal(circuits.load(tmp_path / "cut").W_U, circuits.load(tmp_path / "whole").W_U)


def test_a_model_is_overwritten_only_when_asked(tmp_path, worded):
    circuits.train(tmp_path, steps=3)
    (tmp_path / "notes.txt").write_text("mine")
    weights = (tmp_path / "weights.safetensors").read_bytes()
    with pytest.raises(CircuitsError, match="already holds a model"):
        circuits.train(tmp_path, steps=1)
    assert (tmp_path / "weights.safetensors").read_bytes() == weights
    circuits.train(tmp_path, steps=1, overwrite=True)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step0", "step1"]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(CircuitsError, match="holds a transformers model"):
        circuits.train(worded, overwrite=True)


def test_hand_built_models_save_exactly(tmp_path, task):
    model = circuits.handbuilt.planted("zoo", disguise=0).model
    circuits.save(model, tmp_path)
    assert torch.equal(circuits.load(tmp_path)(task.clean), model(task.clean))
    with pytest.raises(CircuitsError, match="save_pretrained"):
        circuits.save(circuits.load(tiny("gpt2")), tmp_path / "other")


def test_format_version_1_opens(request):
    model = circuits.load(request.config.rootpath / "tests/stored" / "model-v1")
    assert model(torch.tensor([[0, 3, 1, 2, 3, 1]])).argmax(-1)[0, -2:].tolist() == [1, 2]


@pytest.mark.parametrize(
    "change, message",
    [({"version": 4}, "upgrade"), ({"format": "other"}, "not in the format"), ({"sizes": {"n_layers": 2}}, "damaged"),
     ({"sizes": dict(n_layers=3, n_heads=1, d_model=64, d_head=64, d_vocab=64, n_ctx=48)}, "lacks blocks.2.W_Q"),
     ({"sizes": dict(n_layers=2, n_heads=1, d_model=10**9, d_head=64, d_vocab=64, n_ctx=48)}, "the limit is")],
)  # fmt: skip
def test_a_folder_that_cannot_be_read_whole_is_refused(trained, tmp_path, change, message):
    manifest = shutil.copytree(trained.folder, tmp_path / "copy") / "circuits.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(CircuitsError, match=message):
        circuits.load(manifest.parent)


def test_a_history_of_format_version_1_has_todays_keys(request, trained):
    path = request.config.rootpath / "tests/stored/training-v1/training.json"
    stored = disk.read_json(path)
    formats.TRAINING_HISTORY.require_readable(stored, path)
    assert set(stored) - {"format", "version"} <= set(trained.to_dict())
    assert set(stored["history"][0]) <= set(trained.history[0])
