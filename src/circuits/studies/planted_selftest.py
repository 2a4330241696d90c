"""The probe, marked against the planted models, beside the usual test: one repeat at a fixed period."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformer_lens import head_detector

from circuits import progress, torch_modes
from circuits.errors import require_count, require_seed
from circuits.handbuilt import PLANTED, Planted, planted, random_planted
from circuits.handbuilt.planted_models import PERIOD, ROLES
from circuits.probe.induction.confirm import confirm
from circuits.probe.nodes import parse_head
from circuits.provenance import records_options
from circuits.results import Result, versions
from circuits.studies import random_selftest


@dataclass(frozen=True, eq=False, repr=False)
class SelfTest(Result):
    """A row per model, plain and disguised, each with the `truth`, what was `found`, and its `heads`.

    `random` has a row for each random model, in which `verdict` and `discover` are `right`, `missed` or `wrong`.
    """

    passed: bool
    models: tuple[dict[str, Any], ...]
    provenance: dict[str, Any]
    random: tuple[dict[str, Any], ...] = ()

    def _rows(self) -> list[dict[str, Any]]:
        return [{"model": m["model"], "disguised": m["disguised"], **head} for m in self.models for head in m["heads"]]

    def _summary(self) -> str:
        wrong = [model["model"] + " (disguised)" * model["disguised"] for model in self.models if not model["correct"]]
        right = f"The probe is right on {len(self.models) - len(wrong)} of {len(self.models)} planted models."
        lines = [right + f" It is wrong on {', '.join(wrong)}." * bool(wrong)]
        for method, counts in self._marks().items():
            lines.append(
                f"On {len(self.random):,} random ones, {method}: "
                + ", ".join(f"{n:,} {mark}" for mark, n in counts.items())
            )
        return "\n".join(lines)

    def _marks(self) -> dict[str, dict[str, int]]:
        marks, methods = (
            (random_selftest.RIGHT, random_selftest.MISSED, random_selftest.WRONG),
            ("verdict", "discover") * bool(self.random),
        )
        return {one: {mark: sum(row[one] == mark for row in self.random) for mark in marks} for one in methods}

    def _content(self) -> dict[str, Any]:
        return super()._content() | {"marks": self._marks()}


@records_options
def selftest(*, seed: int = 0, random: int = 0) -> SelfTest:
    """Runs `confirm` on every planted model, as built and disguised, and compares it with the ground truth.

    `confirm` and `discover` are also marked on so many `random` models, those of `random_planted` from `seed` on.
    It has `passed` if all the planted models are right, and no random one is wrong.
    """
    seed, random = require_seed(seed), require_count("the number of random models", random, 0, 100_000)
    rows = []
    with progress.step("Probing planted models", 2 * len(PLANTED)) as advance, progress.hidden():
        for name in PLANTED:
            for disguise in (None, seed):
                rows.append(
                    {"model": name, "disguised": disguise is not None, **mark(planted(name, disguise=disguise), seed)}
                )
                advance(1)
    drawn = []
    with progress.step("Probing random models", random) as advance, progress.hidden():
        for own in range(seed, seed + random):
            drawn.append(random_selftest.mark_both(random_planted(own), own))
            advance(1)
    passed = all(row["correct"] for row in rows) and not any(random_selftest.WRONG in row.values() for row in drawn)
    return SelfTest(passed, tuple(rows), {"seed": seed, "versions": versions()}, tuple(drawn))


def mark(plant: Planted, seed: int) -> dict[str, Any]:
    verdict = confirm(plant.model, seed=seed)
    found, usual = random_selftest.found_by(verdict, plant), _usual_test(plant, seed)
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
    with torch_modes.default_modes():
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
