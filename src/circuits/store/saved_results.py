"""Results on disk: what `--json` prints, and what is too bulky for that (see docs/formats.md)."""

import json
import os
from importlib import import_module
from pathlib import Path
from typing import Any

from circuits.errors import require
from circuits.results import FORMAT, VERSION, Result, reporting_damage, to_json_value
from circuits.store import disk, outputs
from circuits.store.from_json import decoded

MAX_MB = 1000
SURVEY_ENTRY = "induction-circuits/survey-entry"
_TRAINING = "induction-circuits/training"
# A file can name only these, so loading runs no code of its choosing. Each is imported when it is needed. The keys
# tell it from those below it in the output of releases that wrote no `format`.
_KINDS = {
    "Report": ("reporting.report", "circuit", "heads"),
    "Verdict": ("probe.induction.verdict", "verdict", "checks"),
    "Sweep": ("probe.patching.effects", "effects", "per_example"),
    "Effect": ("probe.patching.effects", "effect", "per_example"),
    "Attribution": ("probe.patching.effects", "heads", "per_example"),
    "InContext": ("probe.induction.in_context", "intact", "without_heads"),
    "HeadScores": ("probe.attention.head_scores", "heads"),
    "Attention": ("probe.attention.patterns", "patterns"),
    "Composition": ("probe.weights.composition", "pairs", "baseline"),
    "Cost": ("cost.cost_table", "kv_cache_bytes", "lengths"),
    "Reach": ("probe.induction.reach", "lengths"),
    "Curves": ("limits.curves", "measured", "predicted"),
    "SelfTest": ("studies.planted_selftest", "passed", "models"),
    "Survey": ("studies.survey.survey_table", "models"),
    "TrainingRun": ("training.loop", "history", "checkpoints"),
    "ToyRun": ("handbuilt.toy_run",),
    "OVCopying": ("probe.weights.ov_copying",),
    "Circuit": ("probe.discovery.circuit",),
    "Faithfulness": ("probe.discovery.circuit",),
    "TextStudy": ("probe.induction.text_result",),
    "Profiles": ("probe.induction.profiles",),
    "Comparison": ("studies.comparison.changes",),
}


def save_result(result: Result, path: disk.PathLike, *, overwrite: bool = False) -> Path:
    """Writes any result as JSON, from which `load_result` makes it again, figures included.

    A file that is no earlier saved result is replaced only with `overwrite`.
    """
    require(
        type(result).__name__ in _KINDS and isinstance(result, Result),
        f"a {type(result).__name__} is no result (models are saved by circuits.save)",
    )
    outputs.check(path, outputs.RESULT, overwrite)
    text = json.dumps(result.to_dict() | to_json_value(result._bulk()), allow_nan=False) + "\n"
    require(len(text) <= MAX_MB * 10**6, f"this result would be larger than the limit of {MAX_MB:,} MB")
    disk.write(path, text)
    return Path(path)


def load_result(path: disk.PathLike) -> Any:
    """Loads what `save_result` wrote, what a command printed with `--json`, a run's history or a survey's entry.

    No model is loaded.
    """
    content = disk.read_json(path, MAX_MB)
    with reporting_damage(str(path)):
        name, complete = _kind_of(content, path)
        require(name in _KINDS, f"{path} holds a result of a kind that this release does not know: {name[:40]}")
        if content.get("format") == SURVEY_ENTRY:
            content = _as_survey(content)
        elif not complete:
            content = _completed(content)
        kind = getattr(import_module(f"circuits.{_KINDS[name][0]}"), name)
        result = decoded(kind, content, complete)
        repr(result), result.to_dict()
    result._came_from(str(path))
    return result


def _kind_of(content: dict[str, Any], path: disk.PathLike) -> tuple[str, bool]:
    """The name of the result's class, and whether its writer gave every field."""
    if content.get("format") in (FORMAT, SURVEY_ENTRY, _TRAINING):
        disk.require_version(content, path, VERSION)
        others = {SURVEY_ENTRY: "Survey", _TRAINING: "TrainingRun"}
        return others.get(content["format"]) or str(content["result"]), True
    if content.get("result") in list(_KINDS):
        raise KeyError("format")
    name = next((name for name, (_, *keys) in _KINDS.items() if keys and content.keys() >= set(keys)), "")
    require(name and ("provenance" in content or name == "Report"), f"{path} is no saved result")
    return name, False


def _as_survey(entry: dict[str, Any]) -> dict[str, Any]:
    """A survey's entry as the survey of that one model."""
    settings, row = entry["settings"], entry["result"]
    provenance = {
        "seed": settings["seed"],
        "sequences": settings["n_sequences"],
        "dtype": settings["dtype"],
        "versions": row["circuit"]["provenance"]["versions"],
    }
    return {"models": [{"model": settings["model"], "revision": settings["revision"], **row}], "provenance": provenance}


def _completed(content: dict[str, Any]) -> dict[str, Any]:
    """With what the first release did not print."""
    for own in (content, content.get("circuit")):
        if isinstance(own, dict) and isinstance(own.get("provenance"), dict):
            own["provenance"].setdefault("layers_without_attention", [])
    examples = len(content["clean"]) if isinstance(content.get("clean"), list) else 0
    return {"notes": [], "rows": list(range(examples)), **content}


def as_result(given: Any) -> Any:
    """A result, or the one in a file. None for anything else, such as a model or its name."""
    if isinstance(given, str | os.PathLike) and (os.path.isfile(given) or str(given).lower().endswith(".json")):
        return None if os.path.isdir(given) else load_result(given)
    return given if isinstance(given, Result) else None
