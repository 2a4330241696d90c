"""The figure of a mechanism, for explanations that are drawn at random."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from families import HOSTILE
from hypothesis import given
from hypothesis import strategies as st

import circuits
from circuits.plots.token_columns import token_columns

STORED = circuits.load_result(Path(__file__).parent.parent / "stored/result-v1/Explanation.json")


def random_explanation(seed):
    """Up to 24 groups with links both ways, at up to nine spans, of which the example lacks one."""
    rng = np.random.default_rng(seed)
    spans = [*(f"span {index}" for index in range(rng.integers(1, 9))), "END"]
    at = [*rng.choice(["other", *spans[1:-1]], rng.integers(1, 40)).tolist(), "END"]
    groups, nodes = [], []
    for index in range(rng.integers(1, 25)):
        reads, writes = rng.choice(spans, 2).tolist()
        names = [f"L{index}H{head}" for head in range(rng.integers(1, 16))]
        row = {"group": f"G{index}", "nodes": names, "reads": reads, "writes": writes, "sign": rng.choice([-1, 1])}
        groups.append(STORED.groups[0] | row | {"position_in_example": None})
        attention = {"attention": dict.fromkeys(spans, 0.1), "attention_in_example": rng.random(len(at)).tolist()}
        nodes.append(STORED.nodes[0] | row | attention)
    links = []
    for sender, receiver in rng.integers(len(groups), size=(60, 2)):
        ends = {
            "sender": groups[sender]["group"],
            "receiver": groups[receiver]["group"],
            "span": groups[sender]["writes"],
        }
        if sender == receiver:
            ends |= {"sender": "embed"}
        links.append(STORED.links[0] | ends | {"into": rng.choice(list("qkv")), "effect": rng.normal()})
    example = STORED.example | {"clean": rng.choice(HOSTILE, len(at)).tolist(), "spans": at}
    return replace(
        STORED, spans=("other", *spans), groups=tuple(groups), nodes=tuple(nodes), links=tuple(links), example=example
    )


def points_of(trace):
    """Points along a trace's line, less than a pixel apart."""
    corners = np.column_stack([trace.x, trace.y])
    return np.linspace(corners[:-1], corners[1:], 600 if len(corners) == 2 else 8).reshape(-1, 2)


@given(st.integers(0, 10**6))
def test_no_line_crosses_a_box_and_no_boxes_overlap(seed):
    figure = random_explanation(seed).plot()
    drawn = [trace for trace in figure.data if trace.meta]
    boxes = [trace.meta["box"] for trace in drawn if "box" in trace.meta]
    x, y = np.concatenate([points_of(trace) for trace in drawn if "box" not in trace.meta and len(trace.x) > 1]).T
    for left, top, right, bottom in boxes:
        assert not ((x > left + 0.1) & (x < right - 0.1) & (y > top + 0.1) & (y < bottom - 0.1)).any()
        assert 0 <= left < right <= figure.layout.xaxis.range[1] and 0 <= top < bottom <= figure.layout.yaxis.range[0]
    for a, b in combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    assert "<img" not in figure.to_json().replace("\\u003c", "<")


def test_groups_stand_by_token_and_by_depth():
    figure = STORED.plot()
    boxes = {trace.text[6]: trace.meta["box"] for trace in figure.data if trace.meta and "box" in trace.meta}
    middle = {
        text.split()[0].removeprefix("<b>").removesuffix("</b>"): (box[0] + box[2]) / 2 for text, box in boxes.items()
    }
    tops = [box[1] for text, box in boxes.items() if text.startswith("<b>G")]
    assert tops == sorted(tops, reverse=True) and len(tops) == 3
    for group in STORED.groups:
        assert middle[group["group"]] == pytest.approx(middle[group["writes"]], abs=3)
    assert {"q", "kv"} <= {trace.text[0] for trace in figure.data if trace.mode == "markers+text"}
    assert figure.layout.width == 528 and "ioi" in figure.layout.title.text


def test_a_span_in_several_runs_stands_where_it_is_read():
    spans = ["other", "changed", "answer", "changed", "changed", "END"]
    node = STORED.nodes[0] | {"reads": "changed", "attention_in_example": [0.5, 0.1, 0, 0.4, 0, 0]}
    explanation = replace(STORED, groups=(), nodes=(node,), example={"clean": list("abcdef"), "spans": spans})
    columns = token_columns(explanation, {"changed", "END"})
    assert [(column.span, "".join(column.tokens)) for column in columns] == [
        (None, "abc"),
        ("changed", "de"),
        ("END", "f"),
    ]
