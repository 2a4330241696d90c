"""Writes a circuit from `circuits.discover` as one HTML page, with its graph and the evidence that it is faithful."""

from circuits.base_names import command_with_base_names, with_base_names
from circuits.probe.discovery.circuit import Circuit
from circuits.reporting.templates import figure_for_page, render
from circuits.store import disk, outputs

_GRAPH_TOP_MARGIN = 76  # Pixels, which leave room for the graph's controls.


def save(path: disk.PathLike, circuit: Circuit, command: str, overwrite: bool = False) -> None:
    """Write the circuit's page, which shows `command` as the way to make it again.

    Pages are made to be shared, so each file path in them is cut to its last part: "/home/me/pairs.csv" becomes
    "pairs.csv". A file that is not an earlier page of this package is replaced only with `overwrite`.
    """
    outputs.check_output_path(path, outputs.PAGE, overwrite)
    # If the circuit was loaded from a JSON file, a missing or malformed value is reported as damage to that file.
    with circuit._reporting_file_damage():
        html = _render_circuit(with_base_names(circuit), command_with_base_names(command))
    disk.write(path, html)


def _render_circuit(circuit: Circuit, command: str) -> str:
    """Return the page's HTML, with those figures that the circuit has data for."""
    figures = {}
    if circuit.edges:
        figures["graph"] = figure_for_page(circuit.plot("graph"), top_margin=_GRAPH_TOP_MARGIN)
    # `conditions` has the faithfulness and the KL of the circuit alone, of the model without it, and of random
    # circuits. It is empty if those were not measured. "evidence" draws them as bars, and "curve" draws the
    # faithfulness and the KL against the number of edges kept.
    if circuit.conditions:
        figures["evidence"] = figure_for_page(circuit.plot("evidence"))
        figures["curve"] = figure_for_page(circuit.plot("curve"))
    return render(
        "circuit.html", circuit=circuit, provenance=circuit.provenance, command=command, data={"figures": figures}
    )
