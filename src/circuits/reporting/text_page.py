"""Writes the result of `circuits.study_text` as one HTML page. The report shows the same findings as one section."""

from collections.abc import Sequence
from typing import Any

from circuits.base_names import base_name, command_with_base_names, with_base_names
from circuits.plots.shaded_text import display_text, passage_figures
from circuits.plots.text_study_plots import text_study_figures
from circuits.probe.induction.text_result import TextStudy
from circuits.probe.induction.token_repeats import TOKEN_KINDS
from circuits.reporting.frame import PageFigure, figure_for_page, render
from circuits.store import disk, outputs


def save(
    path: disk.PathLike, study: TextStudy, command: str, overwrite: bool = False, files: Sequence[disk.PathLike] = ()
) -> None:
    """Write the study's page, which names the text's `files`, and shows `command` as the way to make it again.

    Pages are made to be shared, so each file path in them is cut to its last part. A file that is not an earlier page
    of this package is replaced only with `overwrite`.
    """
    outputs.check_output_path(path, outputs.PAGE, overwrite)
    # If the study was loaded from a JSON file, a missing or malformed value is reported as damage to that file.
    with study._reporting_file_damage():
        study = with_base_names(study)
        names = [base_name(str(file)) for file in files]
        html = render(
            "text.html",
            provenance=study.provenance,
            command=command_with_base_names(command),
            data={
                "model": study.provenance["model"],
                "input": names[0] if names else None,
                "figures": study_figures(study),
            },
            **study_variables(study, names),
        )
    disk.write(path, html)


def study_figures(study: TextStudy) -> dict[str, PageFigure]:
    """Return the study's figures, under the names by which `text_findings.html` places them."""
    return {f"text_{kind}": figure_for_page(draw(), f"text {kind}") for kind, draw in text_study_figures(study).items()}


def study_variables(study: TextStudy, file_names: Sequence[str] = ()) -> dict[str, Any]:
    """Return what `text_findings.html` needs. `passages` has each passage under the name of its figure."""
    passages = {f"text_{kind}": passage for kind, passage in zip(passage_figures(study), study.passages, strict=False)}
    menu = {
        name: f"{passage['direction']} {passage['effect']:+.2f}: {display_text(passage['token'])}"
        for name, passage in passages.items()
    }
    return {
        "study": study,
        "file_names": file_names,
        "passages": passages,
        "passage_menu": menu,
        "token_kinds": TOKEN_KINDS,
    }
