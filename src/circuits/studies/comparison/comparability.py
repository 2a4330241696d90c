"""Whether two results answer the same question: what is refused, and what the reader is told."""

from collections.abc import Iterator
from typing import Any

from circuits.errors import require
from circuits.probe.nodes import parse_head

_SAME_QUESTION = ("metric", "direction", "site", "method", "into")
_SAME_EXAMPLES = ("sequences_sha256", "task_sha256", "prompts_sha256", "text_sha256")
_NO_MATTER = ("seed", "n_sequences", "metric")


def require_one_question(a: Any, b: Any) -> None:
    kinds = [type(one).__name__ for one in (a, b)]
    require(kinds[0] == kinds[1], f"results of different kinds cannot be compared: a {kinds[0]} and a {kinds[1]}")
    require(kinds[0] not in ("Comparison", "Survey", "SelfTest"), f"a {kinds[0]} is itself of several models")
    asked = {name: [getattr(one, name, None) for one in (a, b)] for name in _SAME_QUESTION}
    for name, (own, other) in (asked | {"baseline": _noted(a, b, "baseline")}).items():
        require(own == other, f"the two results differ in their {name}: {own} and {other}")


def same_shape(a: Any, b: Any) -> bool:
    """Grouped queries give a sweep of keys or values another `axis`."""
    widths, axes = _noted(a, b, "d_model"), [getattr(one, "axis", None) for one in (a, b)]
    return _shape(a) == _shape(b) and widths[0] == widths[1] and axes[0] == axes[1]


def same_examples(a: Any, b: Any) -> bool | None:
    """None if they do not say."""
    if not (hashes := [own for key in _SAME_EXAMPLES if all(own := _noted(a, b, key))]):
        return None
    held = [one.provenance.get("held_out_rows") for one in (a, b)]
    return any(own == other for own, other in hashes) and held[0] == held[1]


def caveats(a: Any, b: Any) -> Iterator[str]:
    kind, (own, other) = type(a).__name__, map(_options, (a, b))
    ignored = _NO_MATTER + ("memory_mb",) * (kind != "Circuit")
    if differing := [name for name in own if name in other and name not in ignored and own[name] != other[name]]:
        yield f"They were made with different options: {', '.join(differing)}."
    if getattr(a, "intervention", None) != getattr(b, "intervention", None):
        yield f"The interventions differ. A: {a.intervention}. B: {b.intervention}."
    firsts = [token and token["text"] for token in _noted(a, b, "first_token")]
    if all(firsts) and firsts[0] != firsts[1]:
        yield f"They have different first tokens, {firsts[0]!r} and {firsts[1]!r}, which alone can move scores."
    for name, one in zip("AB", (a, b), strict=True):
        if getattr(one, "status", None) == "no_behaviour":
            yield f"{name} does not do the task and was not searched, so there are no circuits to compare."


def _noted(a: Any, b: Any, key: str) -> list[Any]:
    """What both have in their provenance. Earlier releases noted less."""
    both = [one.provenance.get(key) for one in (a, b)]
    return [None, None] if None in both else both


def _options(result: Any) -> dict[str, Any]:
    about = result.provenance
    return {"dtype": about.get("dtype"), **about.get("options", {}), **about.get("task_options", {})}


def _shape(result: Any) -> list[int] | None:
    if "shape" in result.provenance or type(result).__name__ == "TextStudy":
        return result.provenance["shape"]
    last = (getattr(result, "scores", result) if hasattr(result, "verdict") else result)._rows()[-1:]
    if hasattr(result, "effects"):
        return list(result.effects.shape)
    return [count + 1 for count in parse_head(last[0]["head"])] if last and "head" in last[0] else None
