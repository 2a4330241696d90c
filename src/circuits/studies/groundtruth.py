"""The probe, marked against the planted models, beside the usual test: one repeat at a fixed period."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformer_lens import head_detector

from circuits import modes, progress
from circuits.errors import require_seed
from circuits.handbuilt import PLANTED, Planted, planted
from circuits.handbuilt.planting import PERIOD, ROLES
from circuits.probe.heads import parse_head
from circuits.probe.induction.verdict import confirm
from circuits.results import Result, versions


@dataclass(frozen=True, eq=False, repr=False)
class SelfTest(Result):
    """A row per model, plain and disguised, each with the `truth`, what was `found`, and its `heads`."""

    passed: bool
    models: tuple[dict[str, Any], ...]
    provenance: dict[str, Any]

    def _rows(self) -> list[dict[str, Any]]:
        return [{"model": m["model"], "disguised": m["disguised"], **head} for m in self.models for head in m["heads"]]

    def _summary(self) -> str:
        wrong = [model["model"] + " (disguised)" * model["disguised"] for model in self.models if not model["correct"]]
        right = f"The probe is right on {len(self.models) - len(wrong)} of {len(self.models)} planted models."
        return right + f" It is wrong on {', '.join(wrong)}." * bool(wrong)


def selftest(*, seed: int = 0) -> SelfTest:
    """Runs `confirm` on every planted model, as built and disguised, and compares it with the ground truth."""
    seed = require_seed(seed)
    rows = []
    with progress.step("Probing planted models", 2 * len(PLANTED)) as advance, progress.hidden():
        for name in PLANTED:
            for disguise in (None, seed):
                rows.append(
                    {"model": name, "disguised": disguise is not None, **mark(planted(name, disguise=disguise), seed)}
                )
                advance(1)
    return SelfTest(all(row["correct"] for row in rows), tuple(rows), {"seed": seed, "versions": versions()})


def mark(plant: Planted, seed: int) -> dict[str, Any]:
    verdict = confirm(plant.model, seed=seed)
    found = {key: getattr(verdict, key) for key in plant.circuit}
    found |= {role: sorted(found[role], key=parse_head) for role in ROLES}
    usual = _usual_test(plant, seed)
    heads = [
        {
            "head": row["head"],
            "true_label": plant.labels[row["head"]],
            "label": row["label"],
            "true_role": _role(plant.circuit, row["head"]),
            "role": _role(found, row["head"]),
            "induction": row["induction"],
            **usual[row["head"]],
        }
        for row in verdict.scores._rows()
    ]
    correct = found == plant.circuit and all(head["label"] == head["true_label"] for head in heads)
    return {
        "description": plant.description,
        "correct": correct,
        "truth": plant.circuit,
        "found": found,
        "heads": heads,
    }


def _role(circuit: dict[str, Any], head: str) -> str | None:
    return next((role.removesuffix("_heads") for role in ROLES if head in circuit[role]), None)


def _usual_test(plant: Planted, seed: int) -> dict[str, dict[str, float]]:
    """The mean of the induction stripe, and TransformerLens's head detector, on BOS and a segment twice.

    `detect_head` wants a tokenizer, so this calls the two functions that it consists of, with its defaults.
    """
    segment = torch.from_numpy(1 + np.random.default_rng(seed).permutation(plant.model.cfg.d_vocab - 1)[:PERIOD])
    tokens = torch.cat([segment.new_zeros(1), segment, segment])[None]
    with modes.ordinary():
        _, cache = plant.model.run_with_cache(tokens, names_filter=lambda name: name.endswith("hook_pattern"))
    scores = {}
    for name in plant.labels:
        layer, head = parse_head(name)
        pattern = cache["pattern", layer][0, head]
        scores[name] = {"fixed_period": pattern.diagonal(1 - PERIOD)[-PERIOD:].mean().item()}
        for kind in ("induction", "previous_token", "duplicate_token"):
            wanted = getattr(head_detector, f"get_{kind}_head_detection_pattern")(tokens)
            scores[name][f"detector_{kind}"] = head_detector.compute_head_attention_similarity_score(
                pattern, wanted, exclude_bos=False, exclude_current_token=False, error_measure="mul"
            )
    return scores
