"""Writes a result of `circuits.explain` as one HTML page: its task, its mechanism, the evidence, and all its edges."""

from typing import Any

from circuits.base_names import base_name, command_with_base_names, with_base_names
from circuits.plots.edge_diagram import draw_explained_edges
from circuits.probe.explanation.explanation import Explanation
from circuits.probe.nodes import execution_order, parse_node
from circuits.probe.stats import estimate_from_row
from circuits.reporting.edge_graphs import edge_graphs, label_kinds
from circuits.reporting.frame import figure_for_page, render
from circuits.store import disk, outputs

_LISTED_EDGES = 3000  # A browser is slow with a longer table. The result's JSON has them all.


def save(
    path: disk.PathLike,
    explanation: Explanation,
    command: str,
    overwrite: bool = False,
    pairs_file: disk.PathLike | None = None,
) -> None:
    """Write the page, which names the task's `pairs_file`, and shows `command` as the way to make it again.

    Pages are made to be shared, so each file path in them is cut to its last part. A file that is not an earlier page
    of this package is replaced only with `overwrite`.
    """
    outputs.check_output_path(path, outputs.PAGE, overwrite)
    task_name = None if pairs_file is None else base_name(str(pairs_file))
    with explanation._reporting_file_damage():
        html = _render_explanation(with_base_names(explanation), command_with_base_names(command), task_name)
    disk.write(path, html)


def _render_explanation(explanation: Explanation, command: str, task_name: str | None) -> str:
    figures, graph_menu = edge_graphs(len(explanation.edges), lambda size: draw_explained_edges(explanation, size))
    if explanation.groups:
        figures["mechanism"] = figure_for_page(explanation.plot("mechanism"), "mechanism", shows_title=True)
    nodes = sorted({row["node"] for row in explanation.nodes}, key=lambda name: execution_order(parse_node(name)))
    return render(
        "explanation.html",
        result=explanation,
        task_name=task_name,
        evidence_menu=_evidence_menu(explanation),
        graph_menu=graph_menu,
        node_menu={"": "all nodes"} | {node: node for node in ("embed", *nodes, "logits")},
        labels=label_kinds(row["label_on_random_tokens"] for row in explanation.nodes),
        listed_edges=explanation.edges[:_LISTED_EDGES],
        estimate=estimate_from_row,
        provenance=explanation.provenance,
        command=command,
        data={"model": explanation.provenance["model"], "input": task_name, "figures": figures},
    )


def _evidence_menu(explanation: Explanation) -> dict[str, Any]:
    """Return the choices of a group, such as "G3", and of a node in it, such as "G3 L9H9". A weak node has no group."""
    menu = {"": "nothing"}
    for group in explanation.groups:
        name = group["group"]
        menu[name] = f"{name}, at {group['writes']}"
        menu |= {f"{name} {node}": f"{node} in {name}" for node in group["nodes"]}
    return menu | {
        f"weak {row['node']}": f"{row['node']}, in no group" for row in explanation.nodes if not row["group"]
    }
