"""Writes a circuit from `circuits.discover` as one HTML page: its task, its graph, and the evidence for it."""

from typing import Any

from circuits.base_names import base_name, command_with_base_names, with_base_names
from circuits.plots.edge_diagram import describe_backup, draw_circuit_graph
from circuits.probe.discovery.circuit import Circuit
from circuits.probe.stats import estimate_from_row
from circuits.reporting.edge_graphs import edge_graphs, label_kinds
from circuits.reporting.frame import figure_for_page, render
from circuits.store import disk, outputs


def save(
    path: disk.PathLike,
    circuit: Circuit,
    command: str,
    overwrite: bool = False,
    pairs_file: disk.PathLike | None = None,
) -> None:
    """Write the circuit's page, which names the task's `pairs_file`, and shows `command` as the way to make it again.

    Pages are made to be shared, so each file path in them is cut to its last part: "/home/me/pairs.csv" becomes
    "pairs.csv". A file that is not an earlier page of this package is replaced only with `overwrite`.
    """
    outputs.check_output_path(path, outputs.PAGE, overwrite)
    task_name = None if pairs_file is None else base_name(str(pairs_file))
    # If the circuit was loaded from a JSON file, a missing or malformed value is reported as damage to that file.
    with circuit._reporting_file_damage():
        html = _render_circuit(with_base_names(circuit), command_with_base_names(command), task_name)
    disk.write(path, html)


def _render_circuit(circuit: Circuit, command: str, task_name: str | None) -> str:
    """Return the page's HTML, with those figures that the circuit has data for."""
    figures, graph_menu = edge_graphs(circuit.size, lambda max_edges: draw_circuit_graph(circuit, max_edges))
    if circuit.conditions:  # It is empty if the circuit and its controls were not measured.
        figures |= {kind: figure_for_page(circuit.plot(kind), f"circuit {kind}") for kind in ("evidence", "curve")}
    nodes = ("embed", *circuit._nodes_of(circuit.edges + circuit.backups), "logits")
    return render(
        "circuit.html",
        circuit=circuit,
        task_name=task_name,
        graph_menu=graph_menu,
        node_menu={"": "all nodes"} | {node: node for node in nodes},
        labels=label_kinds(map(circuit.labels.get, nodes)),
        edge_rows=_edge_rows(circuit),
        faithfulness={name: estimate_from_row(row, "faithfulness") for name, row in circuit.conditions.items()},
        provenance=circuit.provenance,
        command=command,
        data={"model": circuit.provenance["model"], "input": task_name, "figures": figures},
    )


def _edge_rows(circuit: Circuit) -> list[dict[str, Any]]:
    """Return the circuit's edges and then its backups, each with its score and the `part` that it plays."""
    rows = [row | {"part": "circuit", "replaces": ()} for row in circuit._listed(circuit.edges)]
    for edge, row in zip(circuit.backups, circuit._listed(circuit.backups), strict=True):
        rows.append(row | {"part": describe_backup(circuit.replaces[edge]), "replaces": circuit.replaces[edge]})
    return rows
