"""What the report says of each head in words.

It keeps two things apart. A head's *label* names a pattern in its attention. Its *role* says what the causal
checks show it to do in the induction circuit. A head can play a role with a small part of its attention.
"""

from typing import Any, NamedTuple

from circuits.plots.label_text import with_spaces
from circuits.probe.attention.head_kinds import KINDS
from circuits.probe.induction.verdict import Verdict


class Role(NamedTuple):
    """A part in the induction circuit."""

    name: str
    candidate_name: str  # Its name if the circuit is not confirmed.
    action: str  # It completes "The head ...".
    label: str | None  # The pattern of attention by which it works.


_FEEDS_KEYS = "feeds the induction heads' keys, by marking each position with"
# For each of the verdict's lists of nodes, their role.
ROLES = {
    "induction_heads": Role(
        "copies the right token",
        "candidate copier",
        "attends to the right token, and raises that token's logit",
        "induction",
    ),
    "suppressor_heads": Role(
        "suppresses the right token",
        "candidate suppressor",
        "attends to the right token as an induction head does, but lowers that token's logit",
        "induction",
    ),
    "previous_token_heads": Role(
        "feeds keys", "candidate feeder of keys", f"{_FEEDS_KEYS} the token just before it", "previous_token"
    ),
    "positional_heads": Role(
        "feeds keys", "candidate feeder of keys", f"{_FEEDS_KEYS} a token a fixed distance before it", "positional"
    ),
    "duplicate_token_heads": Role(
        "feeds queries",
        "candidate feeder of queries",
        "feeds the induction heads' queries, by finding the current token's earlier occurrence",
        "duplicate_token",
    ),
    "relays": Role("relays", "candidate relay", "passes the signal on between other parts of the circuit", None),
}


def role_name(role: Role, verdict: Verdict) -> str:
    return role.name if verdict.verdict == "confirmed" else role.candidate_name


def head_in_words(row: dict[str, Any], verdict: Verdict) -> dict[str, str]:
    """Return the `role`, the `heading` and the `description` of the head that has this row of scores."""
    role = next((role for heads, role in ROLES.items() if row["head"] in getattr(verdict, heads)), None)
    name = "" if role is None else role_name(role, verdict)
    sentences = [_label_meaning(row)] if role is None else _role_sentences(row, role, verdict)
    if row["out_of_reach"]:
        sentences.append("Its window is too short to reach the earlier copy.")
    return {
        "role": name,
        "heading": f"{row['head']}: {name or with_spaces(row['label'])}",
        "description": " ".join(sentences),
    }


def _label_meaning(row: dict[str, Any]) -> str:
    if row["offset"] == 0:
        return "It looks at the current token itself."
    if row["label"] == "positional":
        return f"It looks {row['offset']} tokens back, whatever they are."
    return KINDS[row["label"]].meaning


def _role_sentences(row: dict[str, Any], role: Role, verdict: Verdict) -> list[str]:
    """Say what the head does. If its label names another pattern than its role, say how the two go together."""
    if verdict.verdict == "confirmed":
        sentences = [f"It {role.action}."]
    else:
        sentences = [f"It is only a candidate: the checks did not confirm that it {role.action}."]
    if role.label is None or not KINDS[role.label].scored:
        return [*sentences, _label_meaning(row)]
    share = f"That takes {row[role.label]:.0%} of its attention"
    if row["label"] == role.label:
        return [*sentences, f"{share}."]
    if row["label"] == "other":
        return [*sentences, f"{share}, which is too little for a label."]
    meaning = _label_meaning(row)
    label = with_spaces(row["label"])
    return [*sentences, f"{share}. Its label is “{label}” all the same, since {meaning[0].lower()}{meaning[1:]}"]
