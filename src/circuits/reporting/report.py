"""`circuits.report`, which measures all that one HTML page says about a model's induction circuit.

1. It runs the five causal checks of `circuits.confirm`. Their outcome, with every head's scores, is the *verdict*.
2. It records every head's attention pattern, on a repeated random sequence and on natural text.
3. It tabulates the QK and OV circuits of the main pair of heads, from the weights.
4. Given a text, it measures the in-context learning score of Olsson et al. 2022 (*In-context Learning and Induction
   Heads*), and how much ablating the induction heads raises the loss of each token.

Only the first step is essential. If a later one is refused, as for lack of memory, the report says so in a note.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from circuits import memory
from circuits.base_names import base_name, with_base_names
from circuits.errors import CircuitsError, require, require_count, require_seed, warn
from circuits.plots import check_plots
from circuits.plots.circuit_table_plots import side_by_side
from circuits.plots.registry import Figures, figures
from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.engine.known_tokens import TokenIds, probe_vocabulary
from circuits.probe.induction import in_context, running_text
from circuits.probe.induction.confirm import SEQUENCES, make_verdict
from circuits.probe.induction.in_context import InContext
from circuits.probe.induction.main_pair import main_pair_tables
from circuits.probe.induction.studied_heads import StudiedHeads
from circuits.probe.induction.text_result import TextStudy
from circuits.probe.induction.verdict import Verdict
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.open_model import open_model
from circuits.probe.tasks.files import texts
from circuits.probe.tasks.text import encode_documents, windows
from circuits.probe.weights.table_result import CircuitTable
from circuits.provenance import records_options
from circuits.reporting.embedded_patterns import EmbeddedPatterns, embed_patterns, random_ids_to_show
from circuits.reporting.report_page import render_report
from circuits.reporting.shell_command import command_line, probe_options
from circuits.results import Result
from circuits.store import disk, outputs
from circuits.store.saved_results import as_result
from circuits.token_ranges import ranges_in_python

# The natural text whose attention patterns are shown if the user gives none. Its rare words come twice.
_SAMPLE_TEXT = "Professor Vexley studied tidal orchids. Nobody knew tidal orchids as well as Professor Vexley."
_MAX_STUDIED_TOKENS = 4096  # Of the user's text, which keeps a report quick. `study_text` takes any number.
_MIN_CONTEXT = 128  # Tokens in a context window. A shorter window holds few repeats.
_MAX_CONTEXT = 512  # Tokens in a context window. A longer one would leave few windows.
_TARGET_WINDOWS = 4  # A short text is cut into this many, since confidence intervals are taken over windows.


@dataclass(frozen=True, eq=False, repr=False)
class Report(Result):
    """The measurements behind a report's page, which `save` writes.

    Attributes:
        circuit: The result of `confirm`: the causal checks, and the heads that they found.
        in_context: The in-context learning score, if a long enough text was given.
        command: The shell command, or the line of Python, that makes this report again.
        text: The result of `study_text`, if a text was given.
        provenance: The model, the options and the versions of libraries.
        tables: The composed QK table and the OV table of the circuit's main pair of heads, where it has them.
    """

    circuit: Verdict
    in_context: InContext | None
    command: str
    _views: tuple[EmbeddedPatterns, ...] = ()  # Every head's attention pattern, on each sequence that the page shows.
    _text_note: str | None = None  # Why a text has no in-context score.
    text: TextStudy | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    tables: tuple[CircuitTable, ...] = ()

    @property
    def heads(self) -> HeadScores:
        """Every head's attention scores and label."""
        return self.circuit.scores

    def save(self, path: disk.PathLike, *, overwrite: bool = False) -> Path:
        """Write the report as one HTML file that opens offline.

        Args:
            path: The file to write. Its folder must exist.
            overwrite: Whether to replace a file that is not an earlier page of this package.

        Returns:
            The path of the file.

        Caveats:
            The page quotes passages of the text that was given to `report`, so read it before you share it. Paths in
            it are cut to their last part. It cannot be loaded again: `circuits.save_result` keeps the numbers.

        Example:
            >>> import circuits
            >>> circuits.report(circuits.load("toy"), n_sequences=4).save("toy.html").name
            'toy.html'
        """
        return self._save(path, overwrite)

    def _save(self, path: disk.PathLike, overwrite: bool, text_files: Sequence[disk.PathLike] = ()) -> Path:
        outputs.check_output_path(path, outputs.PAGE, overwrite)
        # If this report was loaded from a JSON file, a missing or malformed value is reported as damage to that file.
        with self._reporting_file_damage():
            shareable = with_base_names(self)  # A copy whose file paths are cut to their last part.
            html = render_report(
                shareable.circuit,
                tables=shareable.tables,
                patterns=shareable._views,
                study=shareable.text,
                in_context=shareable.in_context,
                in_context_note=shareable._text_note,
                command=shareable.command,
                text_files=[base_name(str(file)) for file in text_files],
            )
        disk.write(path, html)
        return Path(path)

    def _rows(self) -> list[dict[str, Any]]:
        return self.heads._rows()

    def _json_fields(self) -> dict[str, Any]:
        return {"heads": self._rows(), **super()._json_fields()}

    def _top_level_json_fields(self) -> dict[str, Any]:
        """Return the JSON that is needed only to load the report again. The heads' rows are not repeated."""
        scores = {key: value for key, value in self.heads._json_fields().items() if key != "heads"}
        return {"scores": scores, "text_note": self._text_note, "views": self._views}

    def _bulky_json_fields(self) -> dict[str, Any]:
        """Return the JSON that only `save_result` writes: the study of the text with its table of every token."""
        if self.text is None:
            return {}
        return {"text": self.text._json_fields() | self.text._bulky_json_fields()}

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Return the fields that the JSON has under other keys: the verdict's head scores, and the private fields."""
        scores = {
            "heads": content["heads"],
            "provenance": content["circuit"]["provenance"],
            **content["scores"],
        }
        private_fields = {f"_{key}": content[key] for key in ("views", "text_note")}
        return {"circuit": content["circuit"] | {"scores": scores}, **private_fields}

    def _summary(self) -> str:
        return self.circuit._summary()


def report(
    model: ModelLike | Verdict | Report,
    *,
    seed: int = 0,
    text: texts.TextLike | None = None,
    n_sequences: int = SEQUENCES,
    early: int = in_context.EARLY,
    late: int = in_context.LATE,
    search: bool = True,
    column: str | None = None,
    tokens: TokenIds | None = None,
    context: int | None = None,
) -> Report:
    """Test a model's induction circuit, and gather the evidence for an HTML page.

    It runs `confirm`, and records every head's attention on a repeated sequence and on the start of a text.

    Args:
        model: A hub name, a folder, or a loaded model. Given a report, the result of `confirm`, or the file of
            either, nothing is measured and `text` is refused.
        seed: Seeds the random sequences, and the random heads that serve as controls.
        text: A string, token ids, the `Path` of a file, or a list of those. The report then also has `study_text` on
            its first 4,096 tokens, and its in-context score if both the text and the model's context are longer than
            `late` tokens.
        n_sequences: How many random sequences the checks run on. More give narrower confidence intervals.
        early: The position of the early token of the in-context score.
        late: The position of its late token. The score is the loss there minus the loss at `early`.
        search: Whether to search for a circuit of another shape if the usual one fails a check. That can take minutes.
        column: The column that holds the text, if `text` is a table.
        tokens: The ids to draw random tokens from, such as `range(1, 64)`. By default, all that the model knows.
        context: The greatest length of a random sequence. By default the model's context, or less if it fails at that.

    Returns:
        A report, whose `save(path)` writes the page. `circuit` is the result of `confirm`, and `heads` has every head's
        scores. `tables` has the QK and OV circuits of the main pair of heads. `text` and `in_context` are None unless
        they were measured.

    Caveats:
        The checks concern sets of heads on repeated random tokens: they do not show that each head is needed. If a
        step after the checks is refused, as for lack of memory, it is left out with a warning and a note in
        `circuit.notes`. A report that is made from the result of `confirm` has no attention patterns and no tables.

    Example:
        >>> import circuits
        >>> report = circuits.report(circuits.load("toy"), n_sequences=4)
        >>> report.circuit.verdict, report.circuit.induction_heads
        ('confirmed', ('L1H0',))
    """
    saved = as_result(model)  # None for a model or its name. A result's file is loaded.
    if saved is None:
        return _measure_report(model, text, seed, n_sequences, early, late, search, column, tokens, context)
    require(
        isinstance(saved, Report | Verdict), f"a report is of a model or a verdict, not of a {type(saved).__name__}"
    )
    require(text is None, "a text needs the model itself, and not a saved result")
    require(tokens is None and context is None, "tokens and context need the model itself, and not a saved result")
    if isinstance(saved, Report):
        return saved
    return _report_of_verdict(saved)


def _report_of_verdict(verdict: Verdict) -> Report:
    """Wrap a finished verdict as a report, without running the model."""
    require(verdict.scores._rows(), "this verdict was printed without its head scores, which a report needs")
    # If the verdict was loaded from a JSON file, a missing key is reported as damage to that file.
    with verdict._reporting_file_damage():
        provenance = verdict.provenance
        options = {
            "revision": provenance.get("revision"),
            "seed": provenance["seed"],
            "sequences": provenance["sequences"],
        }
        if not provenance.get("options", {}).get("search", True):
            options["search"] = False
        given = provenance.get("options", {})
        options |= probe_options(given.get("tokens"), given.get("context"))
        command = command_line(["report", provenance["model"]], options)
        result = Report(circuit=verdict, in_context=None, command=command, provenance=dict(provenance))
    if verdict._source_file:
        result._record_source_file(verdict._source_file)
    return result


@records_options
def _measure_report(
    model: Any,
    text: texts.TextLike | None,
    seed: int,
    n_sequences: int,
    early: int,
    late: int,
    search: bool,
    column: str | None,
    tokens: TokenIds | None,
    context: int | None,
) -> Report:
    """Run the model for each part of a report. The arguments are those of `report`."""
    seed = require_seed(seed)
    n_sequences = require_count("the number of sequences", n_sequences, low=4, high=10_000)
    early, late = in_context.require_early_and_late(early, late)
    require(column is None or text is not None, "column names the column of a text, and no text was given")
    left_out = texts.LeftOut()  # Collects the files and rows that could not be read.
    short_text = None if text is None else texts.read_short(text, column, left_out)
    left_out.warn()

    # `open_model` loads the model if it is a name. The adapter is this package's interface for running it with hooks.
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)  # It holds the tokenizer and the adapter, so the steps below get both from it.
        encoded = None if short_text is None else encode_documents.encode(vocabulary, short_text)
        text_ids = _encode_sample(vocabulary) if encoded is None else encoded.sequences[0]
        known = probe_vocabulary(adapter, tokens, context)
        verdict = make_verdict(known, seed, n_sequences, search)
        refusals: list[str] = []

        views = []
        with _optional_step("The attention patterns", refusals):
            repeated_ids = random_ids_to_show(known, verdict.scores, seed)
            views.append(embed_patterns(vocabulary, "A repeated random sequence", repeated_ids))
            if text_ids:
                views.append(embed_patterns(vocabulary, "Your text" if encoded else "Natural text", text_ids))

        tables: tuple[CircuitTable, ...] = ()
        with _optional_step("The tables of the QK and OV circuits", refusals):
            tables = main_pair_tables(known, verdict, seed)

        score = None
        text_note = None
        if encoded:
            try:
                passages = in_context.full_length_passages(vocabulary, encoded, early, late)[: in_context.MAX_PASSAGES]
            except CircuitsError as error:
                text_note = f"There is no in-context score, since {error}."
            else:
                with _optional_step("The in-context score", refusals):
                    score = in_context.score_passages(
                        vocabulary, passages, StudiedHeads.from_verdict(verdict), seed, early
                    )

        study = None
        n_tokens = sum(map(len, encoded.sequences)) if encoded else 0
        if short_text and n_tokens > 1:
            with _optional_step("The study of the text", refusals):
                study = _study_documents(vocabulary, short_text, n_tokens, left_out, verdict, seed)

    verdict = replace(verdict, notes=(*verdict.notes, *refusals))
    options: dict[str, Any] = {"seed": seed, "n_sequences": n_sequences}
    if short_text:
        options |= {"early": early, "late": late}
    if not search:
        options["search"] = False
    if column is not None:
        options["column"] = column
    options |= probe_options(tokens, context)
    return Report(
        circuit=verdict,
        in_context=score,
        command=_command_to_repeat(model, options, has_text=bool(short_text)),
        _views=tuple(views),
        _text_note=text_note,
        text=study,
        provenance=dict(verdict.provenance),
        tables=tables,
    )


def _encode_sample(vocabulary: Vocabulary) -> list[int]:
    """Return the token ids of a sample sentence, or none if the model has no tokenizer."""
    if vocabulary.tokenizer is None:
        return []
    return vocabulary.encode(_SAMPLE_TEXT)


def _study_documents(
    vocabulary: Vocabulary, text: texts.ShortText, n_tokens: int, left_out: texts.LeftOut, verdict: Verdict, seed: int
) -> TextStudy:
    """Mean-ablate the verdict's induction heads on the start of the documents, and measure each token's loss.

    `n_tokens` is the documents' total length. They are cut into windows, each of which the model runs on separately.
    """
    even_split = n_tokens // _TARGET_WINDOWS + 2  # One more token for each window's BOS, and one to round up.
    context = min(vocabulary.adapter.n_ctx, int(np.clip(even_split, _MIN_CONTEXT, _MAX_CONTEXT)))
    # The documents are numbered, since a page that is shared should not name the user's files.
    documents = encode_documents.whole_documents(vocabulary, text)
    numbered = (document._replace(name=f"text {number}") for number, document in enumerate(documents, start=1))
    text_windows = windows.split_into_windows(vocabulary, numbered, context, _MAX_STUDIED_TOKENS)
    return running_text.study_windows(
        vocabulary,
        text_windows,
        left_out,
        StudiedHeads.from_verdict(verdict),
        seed,
        method="mean",
        draws=running_text.DRAWS,
        context=context,
        max_tokens=_MAX_STUDIED_TOKENS,
    )


def _command_to_repeat(model: Any, options: dict[str, Any], has_text: bool) -> str:
    """Return the shell command that makes the report again, or a line of Python if the model was a loaded object."""
    if isinstance(model, str | os.PathLike):
        return command_line(["report", os.fspath(model)], {**options, "text": "TEXT_FILE" if has_text else None})
    arguments = ["model", *(f"{name}={value!r}" for name, value in options.items() if name != "tokens")]
    if "tokens" in options:
        arguments.append(f"tokens={ranges_in_python(options['tokens'])}")
    if has_text:
        arguments.append("text=text")
    return f'circuits.report({", ".join(arguments)}).save("report.html")'


@contextmanager
def _optional_step(step: str, refusals: list[str]) -> Iterator[None]:
    """Run a step that the report can do without. If it is refused, warn, and append the reason to `refusals`."""
    try:
        with memory.reporting_out_of_memory(doing="it ran"):  # This turns a failed allocation into a CircuitsError.
            yield
    except CircuitsError as error:
        refusal = f"{step} could not be made: {error}."
        refusals.append(refusal)
        warn(refusal)


@figures.register
def _report_figures(result: Report) -> Figures:
    """Give `Report.plot` the figures of the report's verdict, and that of its tables."""
    tables = {"tables": partial(side_by_side, result.tables)} if result.tables else {}
    return {**check_plots.verdict_figures(result.circuit), **tables}
