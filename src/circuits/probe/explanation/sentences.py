"""Says in a plain sentence what a group does. Every part of the sentence is a measurement in the group's row."""

from collections.abc import Sequence

from circuits.probe.explanation import settings
from circuits.probe.explanation.explanation import Row
from circuits.probe.tasks.spans import END, OTHER

_INPUTS = {"q": "queries", "k": "keys", "v": "values"}
_NEARLY_AS_STRONG = 0.5  # Of the strongest link. A second one with that much is named too.


def describe_group(group: Row, relation: str | None, links: Sequence[Row]) -> str:
    """Return a sentence such as "At END, attends to IO (0.71) and raises that token."

    `relation` says what the attended token is to the query, such as "the token before".
    """
    sources = _strongest([link for link in links if link["receiver"] == group["group"]])
    if group["kind"] == "heads":
        aside = "" if relation is None else f", {relation}"
        reads = f"attends to {group['reads']} ({group['attention']:.2f}{aside})"
    else:
        senders = ["the embedding" if link["sender"] == "embed" else link["sender"] for link in sources]
        reads = f"reads {' and '.join(senders) or 'weak nodes'}"

    targets = _strongest([link for link in links if link["sender"] == group["group"]])
    to_groups = [link for link in targets if link["receiver"] != "logits"]
    moves_what_it_reads = group["kind"] == "heads" and group["reads"] in (group["promotes"], group["suppresses"])
    actions = [_on_logits(group)] if moves_what_it_reads or len(to_groups) < len(targets) else []
    if to_groups or not actions:
        against = ", against the answer" if group["sign"] < 0 and group["effect"] < 0 and not actions else ""
        actions.append(f"feeds {_inputs_of(to_groups) or 'weak nodes'}{against}")
    *earlier, last = reads, *actions
    needs_comma = len(earlier) > 1 or " and " in reads or " and " in last
    return f"At {group['writes']}, {', '.join(earlier)}{',' if needs_comma else ''} and {last}."


def _strongest(links: Sequence[Row]) -> list[Row]:
    """The one or two links with the largest effects. If they stand in for each other and have none, flows decide."""
    measure = "effect" if any(abs(link["effect"]) >= settings.WEAKEST_EFFECT for link in links) else "flow"
    ranked = sorted(links, key=lambda link: -abs(link[measure]))
    return [link for link in ranked[:2] if abs(link[measure]) >= _NEARLY_AS_STRONG * abs(ranked[0][measure])]


def _on_logits(group: Row) -> str:
    """What a group that feeds the logits does to them. What it does to the token that it attends to comes first."""
    changes = [("raises", group["promotes"]), ("lowers", group["suppresses"])]
    for verb, span in changes:
        if span == group["reads"] and group["kind"] == "heads":
            return f"{verb} that token"
    for verb, span in changes:
        if span not in (None, END, OTHER):  # Those two say nothing of the answer.
            return f"{verb} the token at {span}"
    return "adds to the logits for the answer" if group["sign"] > 0 else "adds to the logits against the answer"


def _inputs_of(links: Sequence[Row]) -> str:
    """Such as "G3 and the keys and values of G5". MLPs come first, so that none reads as a second owner of the keys."""
    inputs: dict[str, list[str]] = {}
    for link in sorted(links, key=lambda link: link["into"] != "in"):
        inputs.setdefault(link["receiver"], []).append(link["into"])
    return " and ".join(
        receiver if intos == ["in"] else f"the {' and '.join(_INPUTS[into] for into in intos)} of {receiver}"
        for receiver, intos in inputs.items()
    )
