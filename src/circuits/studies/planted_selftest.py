"""The self-test: runs the analyses on hand-built models whose induction circuit was planted, and so is known.

1. `confirm`, the causal test for an induction circuit, runs on each named model, as built and *disguised*: with its
   heads shuffled, its residual basis rotated and a little noise in its weights.
2. Its result is compared with the ground truth: each head's *label* (the kind of its attention pattern), and each
   node's *role* (induction head, previous-token head and so on, or none if it is outside the circuit).
3. For comparison, each head also gets the usual induction score, from one repeat at a fixed period, and the scores of
   TransformerLens's head detector. Several models hold decoy heads that fool these.
4. `explain` is graded on a model that does another task, indirect object identification, as built and disguised.
5. If asked, `confirm`, the edge search `discover` and `explain` are also graded on randomly drawn models.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformer_lens import head_detector

from circuits import progress
from circuits.errors import require_count, require_seed
from circuits.handbuilt.planted_models import FIXED_PERIOD, PLANTED, ROLES, Planted, planted
from circuits.handbuilt.random_models import random_planted
from circuits.probe.induction.confirm import confirm
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import parse_head
from circuits.provenance import records_options
from circuits.results import Result, versions
from circuits.studies import explanation_selftest, random_selftest
from circuits.studies.grades import GRADES, RIGHT, WRONG

_GRADED_METHODS = ("verdict", "discover", "explain")  # The keys of a random model's row that may hold a grade.
_WIDE_EVERY = 3  # A random model whose seed is a multiple of this is as wide as GPT-2.
# For each kind of head, the function that gives its ideal attention pattern on some tokens.
_DETECTION_PATTERNS = {
    "induction": head_detector.get_induction_head_detection_pattern,
    "previous_token": head_detector.get_previous_token_head_detection_pattern,
    "duplicate_token": head_detector.get_duplicate_token_head_detection_pattern,
}


@dataclass(frozen=True, eq=False, repr=False)
class SelfTest(Result):
    """How the analyses did on models whose circuit is known.

    Attributes:
        passed: Whether every named model is right, and no random one is wrong.
        models: A row for each named model, as built and disguised, with the `truth`, what was `found`, whether that
            is `correct`, and a row for each of its `heads`.
        random: A row for each random model, with the grade of `confirm` under `verdict` and that of the edge search
            under `discover`. A grade is "right", "missed" (the circuit was not confirmed, or not found whole) or
            "wrong". `wide` says whether the model has 144 heads or more. A model that has a circuit also has the grade
            of `explain`, and its `groups`.
        mechanisms: A row for the hand-built IOI model, as built and disguised, with that grade and those groups.
    """

    passed: bool
    models: tuple[dict[str, Any], ...]
    provenance: dict[str, Any]
    random: tuple[dict[str, Any], ...] = ()
    mechanisms: tuple[dict[str, Any], ...] = ()

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"model": model["model"], "disguised": model["disguised"], **head}
            for model in self.models
            for head in model["heads"]
        ]

    def _summary(self) -> str:
        wrong_models = []
        for model in self.models:
            if not model["correct"]:
                wrong_models.append(f"{model['model']} (disguised)" if model["disguised"] else model["model"])
        n_right = len(self.models) - len(wrong_models)
        summary = f"The probe is right on {n_right} of {len(self.models)} planted models."
        if wrong_models:
            summary += f" It is wrong on {', '.join(wrong_models)}."
        if self.mechanisms:
            n_right = sum(row["explain"] == RIGHT for row in self.mechanisms)
            summary += f"\nThe explanation is right on {n_right} of {len(self.mechanisms)} hand-built IOI models."
        for kind, wide in (("narrow", False), ("wide", True)):
            rows = [row for row in self.random if row["wide"] == wide]
            for method, counts in _grade_counts(rows).items():
                listed = ", ".join(f"{count:,} {grade}" for grade, count in counts.items())
                summary += f"\nOn {sum(counts.values()):,} {kind} random ones, {method}: {listed}"
        return summary

    def _json_fields(self) -> dict[str, Any]:
        return super()._json_fields() | {"marks": _grade_counts(self.random)}


def _grade_counts(rows: Sequence[dict[str, Any]]) -> dict[str, dict[str, int]]:
    """Count, for each method that was graded on some of these random models, those that got each grade."""
    counts = {}
    for method in _GRADED_METHODS:
        if grades := [row[method] for row in rows if method in row]:
            counts[method] = {grade: grades.count(grade) for grade in GRADES}
    return counts


@records_options
def selftest(*, seed: int = 0, random: int = 0) -> SelfTest:
    """Run `confirm` on hand-built models whose circuit is known, and compare its answers with the truth.

    Each model of `circuits.handbuilt.PLANTED` is tested as built, and disguised by shuffling, rotation and noise.
    So is `explain`, on `circuits.handbuilt.planted_ioi`.

    Args:
        seed: The seed of the disguises and of the test sequences.
        random: The number of random models on which `confirm`, `discover` and `explain` are graded. They are those of
            `circuits.handbuilt.random_planted`, from `seed` on. Those whose seed is a multiple of 3 are `wide`.

    Returns:
        A `SelfTest`. It has `passed` if all the named models are right, and no random one is wrong. `models` and
        `random` have a row for each model, and `to_frame()` one for each head of the named models.

    Caveats:
        A circuit that is missed in a random model does not fail the test: only a false claim does. The models are
        tiny and have no norms, so passing does not show that a trained model is analysed rightly. Each random model
        takes some seconds.

    Example:
        >>> import circuits
        >>> circuits.selftest()
        The probe is right on 18 of 18 planted models.
        The explanation is right on 2 of 2 hand-built IOI models.
    """
    seed = require_seed(seed)
    n_random = require_count("the number of random models", random, 0, 100_000)

    named_rows = []
    with progress.step("Probing planted models", 2 * len(PLANTED)) as advance, progress.hidden():
        for name in PLANTED:
            for disguise in (None, seed):  # As built, and disguised with this seed.
                graded = grade_confirm(planted(name, disguise=disguise), seed)
                named_rows.append({"model": name, "disguised": disguise is not None, **graded})
                advance(1)

    with progress.step("Explaining the IOI model"), progress.hidden():
        mechanisms = [explanation_selftest.grade_ioi(seed, disguise) for disguise in (None, seed)]

    random_rows = []
    with progress.step("Probing random models", n_random) as advance, progress.hidden():
        for model_seed in range(seed, seed + n_random):
            wide = model_seed % _WIDE_EVERY == 0
            model = random_planted(model_seed, wide=wide)
            random_rows.append({**random_selftest.grade_methods(model, model_seed), "wide": wide})
            advance(1)

    named_are_right = all(row["correct"] for row in named_rows) and all(row["explain"] == RIGHT for row in mechanisms)
    random_grades = [row.get(method) for row in random_rows for method in _GRADED_METHODS]
    return SelfTest(
        passed=named_are_right and WRONG not in random_grades,
        models=tuple(named_rows),
        provenance={"seed": seed, "versions": versions()},
        random=tuple(random_rows),
        mechanisms=tuple(mechanisms),
    )


def grade_confirm(planted_model: Planted, seed: int) -> dict[str, Any]:
    """Run `confirm` on the model, and return a row that is `correct` if the circuit and all labels are right."""
    verdict = confirm(planted_model.model, seed=seed)
    reported = random_selftest.reported_circuit(verdict, planted_model)
    baseline_scores = _fixed_period_scores(planted_model, seed)
    heads = [
        {
            "head": row["head"],
            "true_label": planted_model.labels[row["head"]],
            "label": row["label"],
            "true_role": _role_of(row["head"], planted_model.circuit),
            "role": _role_of(row["head"], reported),
            "induction": row["induction"],
            **baseline_scores[row["head"]],
        }
        for row in verdict.scores._rows()
    ]
    return {
        "description": planted_model.description,
        "correct": reported == planted_model.circuit and all(head["label"] == head["true_label"] for head in heads),
        "truth": planted_model.circuit,
        "found": reported,
        "heads": heads,
    }


def _role_of(head: str, circuit: dict[str, Any]) -> str | None:
    """Return the head's role, such as "induction" if it is in `circuit["induction_heads"]`, or None if it has none."""
    for role in ROLES:
        if head in circuit[role]:
            return role.removesuffix("_heads")
    return None


def _fixed_period_scores(planted_model: Planted, seed: int) -> dict[str, dict[str, float]]:
    """Score each head in the usual ways, on one sequence: the BOS, and a segment of `FIXED_PERIOD` tokens twice.

    "fixed_period" is the mean of the pattern's induction stripe. The "detector_" scores are TransformerLens's. Its
    `detect_head` needs a tokenizer, so this calls the two functions inside `detect_head`, with the same defaults.
    """
    with open_model(planted_model.model) as adapter:
        segment = torch.from_numpy(1 + np.random.default_rng(seed).permutation(adapter.d_vocab - 1)[:FIXED_PERIOD])
        bos = segment.new_zeros(1)
        tokens = torch.cat([bos, segment, segment])[None]
        cache, hooks = adapter.recording(adapter.sites("pattern"))
        adapter.run(tokens, hooks)

    scores = {}
    for name in planted_model.labels:
        layer, head = parse_head(name)
        pattern = cache["pattern", layer][0, head]
        stripe_in_repeat = pattern.diagonal(1 - FIXED_PERIOD)[-FIXED_PERIOD:]
        scores[name] = {"fixed_period": stripe_in_repeat.mean().item()}
        for kind, detection_pattern in _DETECTION_PATTERNS.items():
            scores[name][f"detector_{kind}"] = head_detector.compute_head_attention_similarity_score(
                pattern, detection_pattern(tokens), exclude_bos=False, exclude_current_token=False, error_measure="mul"
            )
    return scores
