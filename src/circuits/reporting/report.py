"""The report: a verdict, every head's attention, and what the heads do on a text. `report_page.py` draws it."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from circuits import memory
from circuits.base_names import with_base_names
from circuits.errors import CircuitsError, CircuitsWarning, require, require_count, require_seed
from circuits.plots import check_plots
from circuits.plots.registry import Figures, figures
from circuits.probe.attention import patterns
from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.induction import in_context, running_text
from circuits.probe.induction.confirm import SEQUENCES, make_verdict
from circuits.probe.induction.in_context import InContext
from circuits.probe.induction.studied_heads import StudiedHeads
from circuits.probe.induction.text_result import TextStudy
from circuits.probe.induction.verdict import Verdict
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.access import open_model
from circuits.probe.tasks.files import texts
from circuits.probe.tasks.text import windows
from circuits.provenance import records_options
from circuits.reporting import report_page
from circuits.reporting.command_line import command_line
from circuits.reporting.embedded_patterns import View, view
from circuits.results import Result
from circuits.store import disk, outputs
from circuits.store.saved_results import as_result

SAMPLE = "Professor Vexley studied tidal orchids. Nobody knew tidal orchids as well as Professor Vexley."
STUDIED_TOKENS, CONTEXTS, FEWEST_WINDOWS = 4096, (128, 512), 4


@dataclass(frozen=True, eq=False, repr=False)
class Report(Result):
    circuit: Verdict
    in_context: InContext | None
    command: str
    _views: tuple[View, ...] = ()
    _text_note: str | None = None
    text: TextStudy | None = None
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def heads(self) -> HeadScores:
        return self.circuit.scores

    def save(self, path: disk.PathLike, *, overwrite: bool = False) -> Path:
        """Writes the page. A file that is no earlier page of this package is replaced only with `overwrite`."""
        outputs.check(path, outputs.PAGE, overwrite)
        with self._blaming_its_file():
            page = report_page.page(with_base_names(self))
        disk.write(path, page)
        return Path(path)

    def _rows(self) -> list[dict[str, Any]]:
        return self.heads._rows()

    def _content(self) -> dict[str, Any]:
        return {"heads": self._rows(), **super()._content()}

    def _also(self) -> dict[str, Any]:
        scores = {name: own for name, own in self.heads._content().items() if name != "heads"}
        return {"scores": scores, "text_note": self._text_note, "views": self._views}

    def _bulk(self) -> dict[str, Any]:
        return {"text": self.text._content() | self.text._bulk()} if self.text else {}

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        scores = {
            "heads": content["heads"],
            "provenance": content["circuit"]["provenance"],
            **content.get("scores", {}),
        }
        private = {f"_{name}": content[name] for name in ("views", "text_note") if name in content}
        return {"circuit": content["circuit"] | {"scores": scores}, **private}

    def _summary(self) -> str:
        return self.circuit._summary()


def report(
    model: ModelLike | Verdict | Report,
    *,
    seed: int = 0,
    text: texts.Whole | None = None,
    n_sequences: int = SEQUENCES,
    early: int = in_context.EARLY,
    late: int = in_context.LATE,
    search: bool = True,
    column: str | None = None,
) -> Report:
    """`confirm`, and every head's attention on a repeated sequence and on the start of `text`.

    With `text`, a string or a `Path`, it also has `study_text` on its first 4,096 tokens, and if it reaches token
    `late` its in-context score. In a table, `column` holds the text. Given a report, a verdict or the file of one, it
    measures nothing.
    """
    if (saved := as_result(model)) is None:
        return _measured(model, text, seed, n_sequences, early, late, search, column)
    require(
        isinstance(saved, Report | Verdict), f"a report is of a model or a verdict, not of a {type(saved).__name__}"
    )
    require(text is None, "a text needs the model itself, and not a saved result")
    if isinstance(saved, Report):
        return saved
    require(saved.scores._rows(), "this verdict was printed without its head scores, which a report needs")
    with saved._blaming_its_file():
        about = saved.provenance
        options = {"revision": about.get("revision"), "seed": about["seed"], "sequences": about["sequences"]}
        options |= {} if about.get("options", {}).get("search", True) else {"search": False}
        made = Report(saved, None, command_line(["report", about["model"]], options), provenance=dict(about))
    if saved._file:
        made._came_from(saved._file)
    return made


@records_options
def _measured(
    model: Any,
    text: texts.Whole | None,
    seed: int,
    n_sequences: int,
    early: int,
    late: int,
    search: bool,
    column: str | None,
) -> Report:
    seed = require_seed(seed)
    n_sequences = require_count("the number of sequences", n_sequences, 4, 10_000)
    early = require_count("early", early)
    late = require_count("late", late, early + 1)
    require(column is None or text is not None, "column names the column of a text, and no text was given")
    left_out = texts.LeftOut()
    documents = [] if text is None else texts.documents(text, column, left_out)
    left_out.warn()
    text = "\n\n".join(documents) or None
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)
        ids = vocabulary.encode(text or SAMPLE) if text or vocabulary.tokenizer is not None else []
        verdict = make_verdict(vocabulary, seed, n_sequences, search)

        # All that follows is extra: if a step is refused, the report says so and keeps the verdict.
        views, score, study, note, missing = [], None, None, None, list[str]()
        with _extra("The attention patterns", missing):
            views.append(view(vocabulary, "A repeated random sequence", patterns.repeated_ids(vocabulary, seed)))
            if ids:
                views.append(view(vocabulary, "Your text" if text else "Natural text", ids))
        if text and late < adapter.n_ctx and (passages := in_context.whole_passages(vocabulary, text, late)):
            with _extra("The in-context score", missing):
                passages = passages[: in_context.MAX_PASSAGES]
                score = in_context.measure(vocabulary, passages, StudiedHeads.of(verdict), seed, early)
        elif text:
            note = f"There is no in-context score: it needs a text, and a context, of more than {late} tokens."
        if text and len(ids) > 1:
            with _extra("The study of the text", missing):
                context = min(adapter.n_ctx, int(np.clip(len(ids) // FEWEST_WINDOWS + 2, *CONTEXTS)))
                cut = windows.cut(vocabulary, texts.of_documents(documents), context, STUDIED_TOKENS)
                settings = {"context": context, "max_tokens": STUDIED_TOKENS}
                study = running_text.measure(
                    vocabulary, cut, left_out, StudiedHeads.of(verdict), seed, "mean", running_text.DRAWS, **settings
                )
        verdict = replace(verdict, notes=(*verdict.notes, *missing))

    options: dict[str, Any] = {"seed": seed, "n_sequences": n_sequences}
    options |= {"early": early, "late": late} if text else {}
    options |= ({} if search else {"search": False}) | ({} if column is None else {"column": column})
    if isinstance(model, str | os.PathLike):
        command = command_line(["report", os.fspath(model)], {**options, "text": text and "TEXT_FILE"})
    else:
        arguments = "".join(f", {name}={value!r}" for name, value in options.items()) + ", text=text" * bool(text)
        command = f'circuits.report(model{arguments}).save("report.html")'
    return Report(verdict, score, command, tuple(views), note, study, dict(verdict.provenance))


@contextmanager
def _extra(step: str, missing: list[str]) -> Iterator[None]:
    """A step that the report can do without. If it is refused, `missing` gains the reason."""
    try:
        with memory.reporting_out_of_memory("it ran"):
            yield
    except CircuitsError as error:
        missing.append(f"{step} could not be made: {error}.")
        warnings.warn(missing[-1], CircuitsWarning, stacklevel=3)


@figures.register
def _figures(result: Report) -> Figures:
    return check_plots.verdict(result.circuit)
