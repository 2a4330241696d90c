"""The token axis of a mechanism's figure: an example's prompt, cut into a column for each span that the figure uses.

A span may lie in several runs of tokens, as `changed` does on both sides of the answer. Its column is the run that the
groups read and write at most. The tokens between such columns share a narrow one.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from circuits.probe.explanation.explanation import Explanation


@dataclass(frozen=True)
class TokenColumn:
    """Consecutive tokens. `span` is None between the spans in use. A span that the example lacks has no tokens."""

    span: str | None
    tokens: tuple[str, ...]


def token_columns(explanation: Explanation, used_spans: Collection[str]) -> list[TokenColumn]:
    """Return the columns from the start of the prompt to its end."""
    tokens, spans = explanation.example["clean"], explanation.example["spans"]
    # Of each token: the attention of the heads that read its span, and 1 for each node that writes there.
    use = np.zeros(len(tokens))
    for node in explanation.nodes:
        if node["group"] is not None and node["attention_in_example"]:
            use += np.where([span == node["reads"] for span in spans], node["attention_in_example"], 0)
    for group in explanation.groups:
        if group["position_in_example"] is not None:
            use[group["position_in_example"]] += len(group["nodes"])
    runs = [list(run) for _, run in groupby(range(len(tokens)), key=spans.__getitem__)]
    in_use: set[int] = set()
    for span in set(used_spans) & set(spans):
        in_use.update(max((run for run in runs if spans[run[0]] == span), key=lambda run: use[run].sum()))

    if all(token.isdigit() for token in tokens):  # They are ids, which need a space to tell them apart.
        tokens = [f" {token}" for token in tokens]
    columns = [
        TokenColumn(span, tuple(tokens[position] for position in run))
        for span, run in groupby(
            range(len(tokens)), key=lambda position: spans[position] if position in in_use else None
        )
    ]
    absent = [TokenColumn(span, ()) for span in explanation.spans if span in used_spans and span not in spans]
    return [*absent, *columns]
