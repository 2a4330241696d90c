"""All five checks on every family, against plain hooks.

A random model has no circuit, so the heads are given, and the answers are the model's own predictions.
"""

from dataclasses import replace

import numpy as np
import plain
import pytest
import torch

import circuits
from circuits.probe.heads import Head
from circuits.probe.induction import candidates
from circuits.probe.model.access import opened
from circuits.probe.model.vocabulary import Vocabulary
from circuits.probe.tasks import sequences

HEADS, SENDERS = (Head(2, 1), Head(2, 2)), (Head(0, 3), Head(1, 0))
CONTROLS = [(Head(1, 1), Head(2, 0)), (Head(2, 0), Head(2, 3))]


@torch.no_grad()
def test_the_five_checks_equal_plain_hooks(family, monkeypatch):
    model, own_task = family[1], sequences.Probes.task

    def task_of(probes, against):
        task = own_task(probes, against)
        return replace(task, answers=plain.at_positions(family[0](probes.tokens).logits, task).argmax(-1))

    # Attention is watched on a key that every window holds.
    monkeypatch.setattr(sequences.Probes, "targets", property(lambda probes: probes.second[:, None] + probes.steps - 2))
    monkeypatch.setattr(sequences.Probes, "task", task_of)
    monkeypatch.setattr(candidates, "by_function", lambda *_: (HEADS, ()))
    monkeypatch.setattr(candidates, "controls", lambda *_: CONTROLS)
    monkeypatch.setattr(
        candidates, "feeders", lambda _w, _p, route, *_: candidates.Feeders(SENDERS * (route == "key"), {})
    )
    verdict = circuits.confirm(model, n_sequences=6)
    found = {check.name: {name: one.value for name, one in check.measurements.items()} for check in verdict.checks}

    with opened(model) as wiring:
        probes = sequences.repeated(Vocabulary(wiring), sequences.generator(0, "test"), 6)
    task, clean, donor = probes.task(probes.donor), probes.tokens, probes.donor

    def accuracy(tokens, hooks=()):
        logits = plain.at_positions(model.run_with_hooks(tokens, fwd_hooks=list(hooks)), task)
        return (logits.argmax(-1) == task.answers).float().mean().item()

    def attention(pattern):
        return pattern[torch.arange(6)[:, None], 1:3, task.positions, probes.targets].mean().item()

    random = [accuracy(clean, plain.resampling(model, donor, drawn)) for drawn in CONTROLS]
    expected = {
        "behaviour": {"intact": 1, "no_repeat": accuracy(probes.unrepeated), "chance": 1 / 95},
        "necessity": {
            "intact": 1,
            "heads_resampled": accuracy(clean, plain.resampling(model, donor, HEADS)),
            "random_heads": np.mean(random),
            "worst_random_heads": min(random),
        },
        "sufficiency": {
            "intact": 1,
            "no_repeat": accuracy(probes.unrepeated),
            "heads_restored": accuracy(probes.unrepeated, plain.resampling(model, clean, HEADS)),
        },
        "composition": {
            "intact": 1,
            "attention_intact": attention(plain.activation(model, clean, plain.name("pattern", 2))),
        },
        "copying": {},
    }
    for into, inputs in dict(k="keys", q="queries", v="values").items():
        hooks, pattern = plain.cut(model, clean, donor, SENDERS, HEADS, into)
        expected["composition"] |= {
            f"into_{inputs}": accuracy(clean, hooks),
            f"attention_into_{inputs}": attention(pattern),
            f"nats_lost_into_{inputs}": -plain.effect(model, task, clean, hooks).mean(),
        }
    for head in HEADS:
        logits = plain.at_positions(plain.direct(model, clean, *head), task)
        expected["copying"][str(head)] = (logits.gather(-1, task.answers[..., None]).mean() - logits.mean()).item()

    for name, measurements in expected.items():
        assert found[name] == pytest.approx(measurements, abs=2e-5), name
    # What is compared is large enough for a mistake to show.
    assert expected["necessity"]["heads_resampled"] < 1
    assert max(abs(lost) for name, lost in expected["composition"].items() if "nats" in name) > 5e-4
    assert verdict.checks[4].value == pytest.approx(sum(expected["copying"].values()), abs=1e-4)
