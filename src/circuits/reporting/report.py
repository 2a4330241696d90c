"""The report: one HTML file that opens offline. The page itself is in `page/`."""

import base64
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import plotly.graph_objects as go

from circuits.errors import require_count, require_seed
from circuits.plots import evidence, theme
from circuits.plots.figures import Figures, figures
from circuits.plots.heads import label_patterns, pattern_trace
from circuits.probe.attention import patterns
from circuits.probe.attention.kinds import ABSENT, KINDS, scored
from circuits.probe.attention.scores import HeadScores
from circuits.probe.induction import in_context, recurrence, running_text
from circuits.probe.induction.result import Verdict
from circuits.probe.induction.subjects import Subjects
from circuits.probe.induction.text_result import TextStudy
from circuits.probe.induction.verdict import SEQUENCES, argue
from circuits.probe.model.access import opened
from circuits.probe.model.loading import ModelLike
from circuits.probe.model.vocabulary import Vocabulary
from circuits.probe.tasks import texts, windows
from circuits.reporting.command import command_line
from circuits.reporting.pages import bare, render
from circuits.results import Result, plain
from circuits.store import files

SAMPLE = "Professor Vexley studied tidal orchids. Nobody knew tidal orchids as well as Professor Vexley."
SHOWN_TOKENS = 40
STUDIED_TOKENS, STUDIED_CONTEXT = 4096, 512
_ROLES = {
    "induction_heads": "copies",
    "suppressor_heads": "suppresses",
    "previous_token_heads": "feeds keys",
    "positional_heads": "feeds keys",
    "duplicate_token_heads": "feeds queries",
    "relays": "relays",
}


@dataclass(frozen=True, eq=False, repr=False)
class Report(Result):
    circuit: Verdict
    in_context: in_context.InContext | None
    command: str
    _views: dict[str, patterns.Attention]
    _text_note: str | None
    text: TextStudy | None = None

    @property
    def heads(self) -> HeadScores:
        return self.circuit.scores

    def save(self, path: files.PathLike) -> Path:
        """Writes the page. An existing file is replaced only by a whole new one."""
        files.write(path, _render(self))
        return Path(path)

    def _rows(self) -> list[dict[str, Any]]:
        return self.heads._rows()

    def _content(self) -> dict[str, Any]:
        return {"heads": self._rows(), **super()._content()}

    def _summary(self) -> str:
        return self.circuit._summary()


def report(
    model: ModelLike,
    *,
    seed: int = 0,
    text: texts.Whole | None = None,
    n_sequences: int = SEQUENCES,
    early: int = in_context.EARLY,
    late: int = in_context.LATE,
    search: bool = True,
) -> Report:
    """`confirm`, and every head's attention on a repeated sequence and on the start of `text`.

    With `text`, a string or a `Path`, it also has `study_text` on its first 4,096 tokens, and if it reaches token
    `late` its in-context score.
    """
    seed = require_seed(seed)
    n_sequences = require_count("the number of sequences", n_sequences, 4, 10_000)
    early = require_count("early", early)
    late = require_count("late", late, early + 1)
    documents = [] if text is None else texts.documents(text)
    text = "\n\n".join(documents) or None
    with opened(model) as wiring:
        vocabulary, shown = Vocabulary(wiring), {}
        shown["A repeated random sequence"] = patterns.repeated_ids(vocabulary, seed)
        if text is not None or vocabulary.tokenizer is not None:
            shown["Natural text"] = vocabulary.encode(text or SAMPLE)[: min(SHOWN_TOKENS, wiring.n_ctx)]
        views = {title: patterns.look(vocabulary, wiring.heads, ids) for title, ids in shown.items() if ids}

        verdict, score, note = argue(vocabulary, seed, n_sequences, search), None, None
        if text is not None and late < wiring.n_ctx and (passages := in_context.whole_passages(vocabulary, text, late)):
            score = in_context.measure(
                vocabulary, passages[: in_context.MAX_PASSAGES], Subjects.of(verdict), seed, early
            )
        elif text is not None:
            note = f"There is no in-context score: it needs a text, and a context, of more than {late} tokens."
        study = _studied(vocabulary, documents, verdict, seed) if documents else None

    options = {"seed": seed, "n_sequences": n_sequences} | ({"early": early, "late": late} if text else {})
    options |= {} if search else {"search": False}
    if isinstance(model, str | os.PathLike):
        command = command_line(["report", os.fspath(model)], {**options, "text": text and "TEXT_FILE"})
    else:
        arguments = "".join(f", {name}={value}" for name, value in options.items()) + ", text=text" * bool(text)
        command = f'circuits.report(model{arguments}).save("report.html")'
    return Report(verdict, score, command, views, note, study)


def _studied(vocabulary: Vocabulary, documents: list[str], verdict: Verdict, seed: int) -> TextStudy:
    context = min(STUDIED_CONTEXT, vocabulary.wiring.n_ctx)
    cut = windows.cut(vocabulary, texts.pieces(documents), context, STUDIED_TOKENS)
    return running_text.measure(vocabulary, cut, Subjects.of(verdict), seed, context=context, max_tokens=STUDIED_TOKENS)


@figures.register
def _figures(result: Report) -> Figures:
    return evidence.verdict(result.circuit)


def _view(view: patterns.Attention, heads: list[str]) -> dict[str, Any]:
    """Every head's lower triangle at one byte a cell, and the figure to draw them in."""
    size = len(view.tokens)
    cells = np.array([view.patterns.get(head, np.zeros((size, size)))[np.tril_indices(size)] for head in heads])
    frame = theme.styled(label_patterns(go.Figure(pattern_trace(np.zeros((size, size)))), view.tokens), "", 480)
    packed = base64.b64encode(np.rint(255 * cells.clip(0, 1)).astype(np.uint8).tobytes()).decode()
    return {"size": size, "cells": packed, "figure": bare(frame)}


def _render(result: Report) -> str:
    verdict, scores = result.circuit, result.heads
    roles = {head: role for key, role in _ROLES.items() for head in getattr(verdict, key)}
    rows = [{**row, "role": roles.get(row["head"], "")} for row in plain(scores._rows())]
    drawn = {kind: bare(make()) for kind, make in evidence.verdict(verdict).items() if kind != "checks"}
    if result.in_context:
        drawn["in_context"] = bare(result.in_context.plot())
    if result.text:
        drawn |= {f"text_{kind}": bare(result.text.plot(kind)) for kind in ("kinds", "distance", "match", "position")}
        drawn["text_passage"] = bare(result.text.plot("passage"), top=111)
    data = {
        "figures": drawn,
        "maps": {kind: bare(scores.plot(kind)) for kind in ("labels", *scored(), "copying")},
        "views": [_view(view, [row["head"] for row in rows]) for view in result._views.values()],
        "heads": rows,
        "headsPerLayer": scores.shape[1],
        "first": int(np.nan_to_num(scores["induction"], nan=-1).argmax()),
        "colours": {name: theme.legible(kind.colour, theme.INK) for name, kind in KINDS.items()},
        "meanings": {name: kind.meaning for name, kind in KINDS.items()},
        "ink": theme.INK,
    }
    return render(
        "report.html",
        report=result,
        command=result.command,
        verdict=verdict,
        about=verdict.provenance,
        rows=rows,
        data=data,
        scores=scored(),
        kinds=KINDS,
        absent=ABSENT,
        views=list(result._views),
        text_note=result._text_note,
        token_kinds=recurrence.KINDS,
    )
