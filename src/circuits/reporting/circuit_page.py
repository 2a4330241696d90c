"""A discovered circuit as a page."""

from circuits.base_names import command_with_base_names, with_base_names
from circuits.probe.discovery.circuit import Circuit
from circuits.reporting.templates import bare, render
from circuits.store import disk, outputs


def save(path: disk.PathLike, circuit: Circuit, command: str, overwrite: bool = False) -> None:
    """Writes the page of the circuit's graph and evidence. `command` is the one that makes it again."""
    outputs.check(path, outputs.PAGE, overwrite)
    with circuit._blaming_its_file():
        page = _page(with_base_names(circuit), command_with_base_names(command))
    disk.write(path, page)


def _page(circuit: Circuit, command: str) -> str:
    drawn = {}
    if circuit.edges:
        drawn["graph"] = bare(circuit.plot("graph"), top=76)
    if circuit.conditions:
        drawn |= {kind: bare(circuit.plot(kind)) for kind in ("evidence", "curve")}
    return render("circuit.html", circuit=circuit, about=circuit.provenance, command=command, data={"figures": drawn})
