"""How each number of a result was measured. Two that were measured in different ways have no difference."""

import re
from typing import Any

from circuits.cost.cost_table import Cost
from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.attention.patterns import Attention
from circuits.probe.discovery.circuit import Faithfulness
from circuits.probe.induction.in_context import InContext
from circuits.probe.induction.text_result import TextStudy
from circuits.probe.induction.verdict import Verdict
from circuits.probe.patching.effects import Effect, Sweep
from circuits.probe.tasks.metrics import METRICS
from circuits.probe.weights.ov_copying import OVCopying
from circuits.studies.comparison.measures import EDGES, OVERALL, ROLES, Key

# Options that say how an effect was measured, and not which heads or examples it is of.
_OPTIONS_OF_AN_EFFECT = ("method", "positions", "into", "through_mlps")


def differing_method(a: Any, b: Any, key: Key) -> str | None:
    """The ways in which the two results measured this number differently, if there are any."""
    first, second = _method(a, key), _method(b, key)
    if isinstance(a, TextStudy | InContext) and not ("tokenizer" in first and "tokenizer" in second):
        # Without that record, only the same tokens or the same model show that the tokenizer is the same.
        shared = [name for name in ("text_sha256", "model") if a.provenance.get(name) == b.provenance.get(name)]
        if not shared:
            return "tokenizer"
    return ", ".join(name for name in first if name in second and first[name] != second[name]) or None


def _method(result: Any, key: Key) -> dict[str, Any]:
    """How the result measured this number. What an earlier release did not record is left out."""
    about, method = result.provenance, dict[str, Any]()
    options = about.get("options", {})
    if "tokenizer_sha256" in about:  # A loss is per token.
        method["tokenizer"] = about["tokenizer_sha256"]
    if "metric_sha256" in about:
        method["code of the metric"] = about["metric_sha256"]
    if isinstance(result, Effect | Sweep):
        if not key.name.endswith(" prompts"):
            method |= {name: options[name] for name in _OPTIONS_OF_AN_EFFECT if name in options}
            if isinstance(result, Effect):
                method["intervention"] = _kind_of_intervention(result.intervention)
            elif result.axis == "position":
                method["aligned rows"] = about.get("averaged_examples")
                method |= _alignment(result, "aligned_by_positions" in about)
            if key.section == ROLES:  # The highest and lowest effects are of the heads that were measured.
                method["top"] = options.get("top")
        method |= _reading_of_answers(result)
    elif isinstance(result, Attention):
        method |= _alignment(result, len(about.get("averaged_examples", ())) < about.get("examples", 1))
    elif isinstance(result, Faithfulness):
        method |= _reading_of_answers(result)
    elif isinstance(result, TextStudy):
        method["context"] = about.get("context")
        if key.measure != "loss":
            method["method"] = about.get("method")
    elif isinstance(result, InContext):
        method |= {name: about.get(name) for name in ("early", "late", "span")}
    elif isinstance(result, HeadScores):
        method["text or random tokens"] = "text_tokens" in about
    elif isinstance(result, OVCopying) and key.measure == "top1":
        method["n_tokens"] = about.get("n_tokens")
    elif isinstance(result, Cost):
        method["causal"] = about.get("causal")
    elif isinstance(result, Verdict):
        method |= _method_of_a_check(result, key)
    return method


def _kind_of_intervention(description: str) -> tuple[str, ...]:
    """An effect's description without its nodes, such as ("zero", "ablation", "of")."""
    return tuple(word for word in description.split() if not re.fullmatch(r"L\d+H\d+|MLP\d+|embed|logits", word))


def _is_of_first_release(result: Any) -> bool:
    """Told by a key that 0.1 did not record. The recorded version is stale in a checkout that was only pulled."""
    return "slow_paths" not in result.provenance


def _alignment(result: Any, lengths_differ: bool) -> dict[str, Any]:
    """Release 0.1 averaged prompts of different lengths index by index."""
    if _is_of_first_release(result):
        return {"alignment": "by index"}
    return {"alignment": "aligned"} if lengths_differ else {}


def _reading_of_answers(result: Any) -> dict[str, Any]:
    """Release 0.1 took the KL, and the user's own metric, at the first token of a longer answer."""
    if result.metric in METRICS and result.metric != "kl":
        return {}
    about = result.provenance
    if _is_of_first_release(result):
        return {"tokens of an answer": "the first"}
    return {"tokens of an answer": "the first" if about.get("single_tokens", True) else "all"}


def _method_of_a_check(verdict: Verdict, key: Key) -> dict[str, Any]:
    """Copying is read off the heads' outputs, or patched through relays. Composition cuts a path into some input."""
    check = next((check for check in verdict.checks if check.name == key.name and key.section == OVERALL), None)
    if key.section == EDGES:
        return {
            "relays": any(edge.through for edge in verdict.edges if (edge.into == "output") == (key.unit == "logits"))
        }
    if check is None or not check.rule:
        return {}
    if check.name == "copying":
        return {"relays": "direct effects" not in check.rule}
    if check.name == "composition":
        cut = re.match(r"Cutting the path from .*?( through .*)? into their (.*?) takes", check.summary)
        return {"relays": bool(cut[1]), "route": cut[2]} if cut else {}
    return {}
