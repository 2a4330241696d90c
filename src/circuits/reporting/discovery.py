"""A discovered circuit as a page."""

from circuits.probe.discovery.result import Circuit
from circuits.reporting.pages import bare, render
from circuits.store import files, outputs


def save(path: files.PathLike, circuit: Circuit, command: str) -> None:
    outputs.check(path, *outputs.PAGES)
    kinds = ("graph",) * bool(circuit.edges) + ("evidence", "curve") * bool(circuit.conditions)
    drawn = {kind: bare(circuit.plot(kind), top=76 if kind == "graph" else 6) for kind in kinds}
    page = render("circuit.html", circuit=circuit, about=circuit.provenance, command=command, data={"figures": drawn})
    files.write(path, page)
