"""Turning a JSON document that an earlier release stored into the one that this release would store.

Readers call `upgrade` first, and then handle only the current form. The old forms, with samples in tests/stored/:

- A model's `circuits.json` of version 1, which has no `d_mlp`. Those models had no MLPs, which a `d_mlp` of 0 means.
- A model's `circuits.json` of version 1 or 2, which has no `residual_blocks`. The blocks' names were not stored.
- A result that release 0.1 printed with `--json`. It names neither its format nor its class, and lacks later keys.
- A survey, or one of its entries, whose rows have no `run` and `step`. Only a revision such as "step80" gave a step.
- A result whose class has gained keys since, such as a composition without ceilings or a circuit without a ranking.

Training histories have had one form only, and pass through unchanged.

An upgrade invents no measurement. A key that was not recorded is filled in as empty, or with the only value that
the release allowed.

One key is left missing on purpose. The provenance (the record of how a result was made) of a newer analysis has
"slow_paths", a list of the speed-ups that it could not use. `circuits.compare` takes a provenance without that key as
the sign that the result was measured by the methods of release 0.1.
"""

import re
from typing import Any

from circuits.store import formats

Document = dict[str, Any]

# The top-level keys that tell the class of a result of release 0.1. The first match counts, so the order matters.
_IDENTIFYING_KEYS = {
    "Report": {"circuit", "heads"},
    "Verdict": {"provenance", "verdict", "checks"},
    "Sweep": {"provenance", "effects", "per_example"},
    "Effect": {"provenance", "effect", "per_example"},
    "Attribution": {"provenance", "heads", "per_example"},
    "InContext": {"provenance", "intact", "without_heads"},
    "HeadScores": {"provenance", "heads"},
    "Attention": {"provenance", "patterns"},
    "Composition": {"provenance", "pairs", "baseline"},
    "Cost": {"provenance", "kv_cache_bytes", "lengths"},
    "Reach": {"provenance", "lengths"},
    "Curves": {"provenance", "measured", "predicted"},
    "SelfTest": {"provenance", "passed", "models"},
    "Survey": {"provenance", "models"},
    "TrainingRun": {"provenance", "history", "checkpoints"},
}


def upgrade(document: Document) -> Document:
    """Return a stored document in the current form of its format, leaving the argument as it is.

    A document that is current already, or is not recognised, comes back unchanged. A damaged one may raise a
    LookupError or a TypeError.
    """
    if formats.MODEL.matches(document) and document.get("version") in (1, 2):
        sizes = {"d_mlp": 0, **document["sizes"]} if document["version"] == 1 else document["sizes"]
        return document | formats.MODEL.header() | {"sizes": sizes, "residual_blocks": []}
    if "format" not in document and "result" not in document:
        document = _upgrade_result_without_format(document)
    if formats.SURVEY_ENTRY.matches(document) and document.get("version") == 1:
        return document | {"result": _with_run_and_step(document["result"], named_by=document["settings"])}
    if formats.RESULT.matches(document):
        return _upgrade_result(document)
    return document


def _upgrade_result(result: Document) -> Document:
    """Return a result that names its class with the keys that the class has gained since it was stored."""
    match result.get("result"):
        case "Attention":  # Release 0.1 took one prompt, and did not record that.
            return _with_provenance_default(result, "examples", 1)
        case "Composition" if "baseline_overlap" not in result:
            pairs = [{"ceiling": None, "overlap": None} | pair for pair in result["pairs"]]
            return result | {"pairs": pairs, "baseline_overlap": None}
        case "OVCopying" if "embedding" not in result["provenance"]:
            heads = [{"bottom10": None} | row for row in result["heads"]]
            return _with_provenance_default(result | {"heads": heads}, "embedding", "raw")
        case "Survey":
            return result | {"models": [_with_run_and_step(row, named_by=row) for row in result["models"]]}
        case "Circuit" if "ranking" not in result:
            backups = [{"replaces": []} | row for row in result["backups"]]
            unmeasured: Document = {"accuracy": None, "example": {}, "cmd": None, "cpr": None, "ranking": []}
            return unmeasured | result | {"backups": backups}
        case "SelfTest":
            return {"mechanisms": []} | result | {"random": [{"wide": False} | row for row in result["random"]]}
        case "Report":
            return {"tables": []} | result
        case _:
            return result


def _upgrade_result_without_format(document: Document) -> Document:
    """Return a result of release 0.1 with its format, its class and the keys that were added since."""
    class_name = _identify_class(document)
    if class_name is None:
        return document
    return formats.RESULT.header() | {"result": class_name} | _with_added_keys(class_name, document)


def _identify_class(document: Document) -> str | None:
    """Return the name of the class of a result of release 0.1, or None if the document is not one."""
    class_name = next((name for name, keys in _IDENTIFYING_KEYS.items() if document.keys() >= keys), None)
    if class_name == "HeadScores" and any("eigenvalues" in row for row in document["heads"]):
        return "OVCopying"  # The two have the same keys, and differ in their columns.
    return class_name


def _with_added_keys(class_name: str, result: Document) -> Document:
    """Return a result with the keys that its class has gained since release 0.1. Those that it has are kept."""
    match class_name:
        case "Report":
            return _upgrade_report(result)
        case "Verdict":
            return _upgrade_verdict(result)
        case "Sweep":
            return {"method": "resample", "others_per_example": {}} | _upgrade_patching_result(result)
        case "Effect":
            return {"tokens": []} | _upgrade_patching_result(result)
        case "Attribution":
            return {"others_per_example": {}} | _with_attention_in_every_layer(result)
        case "InContext":
            return _upgrade_in_context_score(_with_attention_in_every_layer(result))
        case "HeadScores":
            return _upgrade_head_scores(_with_attention_in_every_layer(result))
        case "Composition":
            return _upgrade_composition(_with_attention_in_every_layer(result))
        case "Attention" | "OVCopying" | "Reach":
            return _with_attention_in_every_layer(result)
        case "Cost":
            return {"state_bytes": None} | result
        case "Curves":
            return {"log_x": True, "log_y": False} | result
        case "SelfTest":
            return {"random": []} | result
        case _:
            return result


def _upgrade_report(report: Document) -> Document:
    """Upgrade a report and the results inside it.

    Its `Verdict` is under "circuit". Its `HeadScores` are split: the row of each head is under "heads", and their
    other fields, such as the notes, are under "scores".
    """
    added: Document = {"text": None, "text_note": None, "views": [], "provenance": {}}
    added["scores"] = _upgrade_head_scores({})
    upgraded = added | report | {"circuit": _upgrade_verdict(report["circuit"])}
    if report["in_context"] is not None:
        upgraded["in_context"] = _upgrade_in_context_score(report["in_context"])
    return upgraded


def _upgrade_verdict(verdict: Document) -> Document:
    """Upgrade the result of `circuits.confirm`. Release 0.1 did not print its head scores, so they stay empty."""
    verdict = _with_attention_in_every_layer(verdict)
    no_scores = _upgrade_head_scores({"heads": [], "provenance": verdict["provenance"]})
    checks = [{"bars": [], "per_sequence": []} | check for check in verdict["checks"]]
    edges = [{"through": []} | edge for edge in verdict["edges"]]
    return {"scores": no_scores, "relays": []} | verdict | {"checks": checks, "edges": edges}


def _upgrade_patching_result(result: Document) -> Document:
    """Upgrade a sweep or a single effect. `rows` numbers the task's examples that were run: all of them, in order."""
    rows = list(range(len(result["clean"])))
    return {"notes": [], "rows": rows} | _with_attention_in_every_layer(result)


def _upgrade_composition(composition: Document) -> Document:
    """Record the model's numbers of layers and heads. The last pair's receiver is its last head, such as "L11H11"."""
    if "shape" in composition["provenance"]:
        return composition
    last_layer, last_head = composition["pairs"][-1]["receiver"].removeprefix("L").split("H")
    return _with_provenance_default(composition, "shape", [int(last_layer) + 1, int(last_head) + 1])


def _with_run_and_step(row: Document, named_by: Document) -> Document:
    """Upgrade a survey's row. `named_by` has its "model" and "revision"."""
    match = re.search(r"step[-_]?(\d+)", named_by["revision"] or "")
    return {"run": named_by["model"] if match else None, "step": int(match[1]) if match else None} | row


def _upgrade_head_scores(scores: Document) -> Document:
    return {"notes": [], "per_sequence": {}} | scores


def _upgrade_in_context_score(score: Document) -> Document:
    return {"difference": None, "random_difference": None} | score


def _with_attention_in_every_layer(result: Document) -> Document:
    """Record that no layer lacks attention, since release 0.1 analysed only models with attention in every layer."""
    return _with_provenance_default(result, "layers_without_attention", [])


def _with_provenance_default(result: Document, key: str, value: Any) -> Document:
    """Return the result with `key` in its provenance, unless it has that key already."""
    if key in result["provenance"]:
        return result
    return result | {"provenance": result["provenance"] | {key: value}}
