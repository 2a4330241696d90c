"""What a set of heads does on running text: each token's loss with them and without.

The text is tokenised once. A first pass over its windows gives the losses, where the heads look, and their mean
outputs. A second gives the losses with them ablated, and with random sets.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits import memory, progress
from circuits.errors import require, require_choice, require_count, require_seed
from circuits.probe.attention.head_scores import score_on_repeats
from circuits.probe.engine import rounding
from circuits.probe.engine.activation_patching import ablation
from circuits.probe.engine.experiment import Experiment
from circuits.probe.engine.token_losses import Streaming
from circuits.probe.induction import notable_passages, token_table
from circuits.probe.induction.confirm import make_verdict
from circuits.probe.induction.studied_heads import StudiedHeads
from circuits.probe.induction.text_result import TextStudy
from circuits.probe.induction.token_table import TokenTable
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site, output_site
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.pytorch.temporary_hooks import Hook
from circuits.probe.model.running import readout
from circuits.probe.model.running.access import open_model
from circuits.probe.nodes import AnyNode, Head, HeadLike, names
from circuits.probe.tasks.files import texts
from circuits.probe.tasks.metrics import METRICS
from circuits.probe.tasks.task import Task
from circuits.probe.tasks.text import windows
from circuits.probe.tasks.text.windows import Windows
from circuits.provenance import records_options

CONTEXT, DRAWS = 1024, 3


@records_options
def study_text(
    model: ModelLike,
    text: texts.Text,
    heads: HeadLike | Iterable[HeadLike] | None = None,
    method: str = "mean",
    context: int | None = None,
    max_tokens: int | None = None,
    *,
    column: str | None = None,
    draws: int = DRAWS,
    seed: int = 0,
) -> TextStudy:
    """The rise in each token's loss when `heads` give their "mean" over this text, or "zero", at every position.

    `text` is a string, a `Path` or an open file (plain text, a folder, or a table with a text `column`), or any
    iterable of those or of records. Each document is cut into windows of `context` tokens, by default 1,024 or the
    model's own if that is less. The heads are the verdict's unless given, and `draws` random sets are ablated too.

    An effect is the total one: it includes whatever later layers do to make up for the heads.
    """
    seed, draws = require_seed(seed), require_count("draws", draws, 0, 100)
    require_choice("method", method, ("mean", "zero"))
    max_tokens = None if max_tokens is None else require_count("max_tokens", max_tokens)
    left_out = texts.LeftOut()
    pieces = texts.pieces(text, column, left_out)
    with open_model(model) as adapter:
        vocabulary, nodes = Vocabulary(adapter), None if heads is None else adapter.parse_nodes(heads)
        context = require_count(
            "context", min(CONTEXT, adapter.n_ctx) if context is None else context, 2, adapter.n_ctx
        )
        cut = windows.cut(vocabulary, pieces, context, max_tokens)
        Streaming(adapter).batches(cut.lengths)  # Refuses what cannot fit, before the verdict's time is spent.
        if nodes is None:
            subjects = StudiedHeads.of(make_verdict(vocabulary, seed))
        else:
            subjects = StudiedHeads(nodes, score_on_repeats(vocabulary, seed))
        left_out.warn()
        return measure(vocabulary, cut, left_out, subjects, seed, method, draws, context=context, max_tokens=max_tokens)


@memory.retried_in_smaller_batches
def measure(
    vocabulary: Vocabulary,
    text: Windows,
    left_out: texts.LeftOut,
    subjects: StudiedHeads,
    seed: int,
    method: str = "mean",
    draws: int = DRAWS,
    **settings: int | None,
) -> TextStudy:
    adapter, nodes = vocabulary.adapter, subjects.nodes
    table, controls = token_table.blank(vocabulary, text), subjects.controls(adapter, seed, draws)
    sets = list(dict.fromkeys([nodes, *controls])) if nodes else []
    batches = Streaming(adapter).batches(text.lengths)
    with progress.step("Running the text", len(text.ids) * (1 + len(sets))) as advance:
        sites = {output_site(node) for own in sets for node in own if method == "mean"}
        means = _intact(
            adapter, text, batches, table, [node for node in nodes if isinstance(node, Head)], sites, advance
        )
        ablations = {own: ablation(own, "mean" if method == "mean" else "zero") for own in sets}
        table.random_effect[table.position > 0] = 0 if controls else np.nan
        for batch in batches if sets else ():
            at, real = _places(text, batch)
            predicted = at[:, 1:][real[:, 1:]]
            for own, losses in Streaming(adapter).patched(text.padded(batch), ablations, {"mean": means}):
                rise = _finite(losses, real) - table.loss[predicted]
                if own == nodes:
                    table.effect[predicted] = rise
                else:
                    table.random_effect[predicted] += rise * controls.count(own) / len(controls)
                advance(int(real.sum()))

    kinds = table.by_kind()
    provenance = adapter.provenance(
        seed=seed,
        method=method,
        draws=draws,
        **settings,
        verdict=subjects.verdict,
        documents=len(text.names),
        left_out={"rows": left_out.rows, "files": left_out.files},
        windows=len(text),
        text_tokens=text.text_tokens,
        text_sha256=text.sha256(),
        tokenizer_sha256=vocabulary.sha256(),
        first_token=vocabulary.describe_first(int(text.ids[0])),
        rounding_noise=_rounding(adapter, text, np.nan_to_num([row["effect"] for row in kinds])) if nodes else None,
    )
    distance, match, position = (table.by(column) for column in ("distance", "match", "position"))
    notes = subjects.notes + left_out.notes() + _notes(text, nodes, controls, draws)
    random_heads, shown = tuple(map(names, controls)), notable_passages.strongest(table)
    return TextStudy(names(nodes), random_heads, kinds, distance, match, position, shown, notes, provenance, table)


def _intact(
    adapter: Adapter,
    text: Windows,
    batches: list[Int[np.ndarray, "index"]],
    table: TokenTable,
    heads: list[Head],
    sites: set[Site],
    advance: Callable[[float], None],
) -> Activations:
    """Fills in the losses and the sources. Gives the mean at each site, over every position of every window."""
    sums: Activations = dict.fromkeys(sites, torch.tensor(0.0, dtype=torch.float64))
    for batch in batches:
        at, real = _places(text, batch)
        sight, counted = _Sight(adapter, heads, at.shape), torch.from_numpy(real).to(adapter.device)

        def add(site: Site, rows: Bool[Tensor, "batch query"], value: Tensor) -> None:
            sums[site] = sums[site] + value[rows].float().sum(0).cpu().double()

        def hooks(span: slice, sight: _Sight = sight, counted: Tensor = counted) -> list[tuple[Site, Hook]]:
            return [*((site, partial(add, site, counted[:, span])) for site in sites), *sight.hooks(span)]

        predicted = at[:, 1:][real[:, 1:]]
        table.loss[predicted] = _finite(Streaming(adapter).intact(text.padded(batch), hooks), real)
        for column, found in ((table.source, sight.source), (table.attention, sight.attention)) if heads else ():
            column[predicted] = found.cpu().numpy()[:, :-1][real[:, 1:]]
        advance(int(real.sum()))
    return {site: (total / len(text.ids)).to(adapter.device, adapter.dtype)[None, None] for site, total in sums.items()}


class _Sight:
    """For each query, the key that gets most of these heads' mean attention. Position 0 is where they rest."""

    def __init__(self, adapter: Adapter, heads: list[Head], shape: tuple[int, ...]) -> None:
        self.heads, self.layers = heads, sorted({head.layer for head in heads})
        self.source = torch.zeros(shape, dtype=torch.long, device=adapter.device)
        self.attention = torch.zeros(shape, device=adapter.device)

    def hooks(self, span: slice) -> list[tuple[Site, Hook]]:
        self.total: Tensor | float = 0.0
        return [(("pattern", layer), partial(self._note, span, layer)) for layer in self.layers]

    def _note(self, span: slice, layer: int, pattern: Float[Tensor, "batch head query key"]) -> None:
        own = [head.head for head in self.heads if head.layer == layer]
        self.total = total = self.total + pattern[:, own].float().sum(1)
        if layer == self.layers[-1]:
            total[..., 0] = 0
            most, key = total.max(-1)
            self.attention[:, span], self.source[:, span] = most / len(self.heads), key.where(most > 0, 0)


def _places(
    text: Windows, batch: Int[np.ndarray, "index"]
) -> tuple[Int[np.ndarray, "index pos"], Bool[np.ndarray, "index pos"]]:
    """Where in the table each position of these windows is, and which of them are not padding."""
    ends = text.edges[batch + 1, None]
    at = text.edges[batch, None] + np.arange((ends[:, 0] - text.edges[batch]).max())
    return at, at < ends


def _finite(losses: Float[Tensor, "batch pos-1"], real: Bool[np.ndarray, "batch pos"]) -> Float[np.ndarray, "token"]:
    own = losses.cpu().numpy()[real[:, 1:]]
    require(np.isfinite(own).all(), "the loss is infinite: the model bans a token of the text")
    return own


def _rounding(adapter: Adapter, text: Windows, effects: Float[np.ndarray, "kind"]) -> float | None:
    tokens = text.padded([int(text.lengths.argmax())])[:, : readout.POSITIONS]
    task = Task(tokens, tokens, torch.arange(tokens.shape[1] - 1), tokens[:, 1:])
    return rounding.measure_noise(Experiment(adapter, task, METRICS["logprob"], "noise"), None, np.abs(effects).max())


def _notes(
    text: Windows, nodes: tuple[AnyNode, ...], controls: list[tuple[AnyNode, ...]], draws: int
) -> tuple[str, ...]:
    fewer = min(map(len, controls), default=len(nodes))
    notes = {
        f"The text was read only up to token {text.text_tokens:,}.": text.cut,
        "One window gives no intervals: use more text, or a shorter context.": len(text) == 1,
        "There are no other heads to compare with.": nodes and draws and not controls,
        f"The random sets have only {fewer}, not {len(nodes)}: there are too few others.": fewer < len(nodes),
    }
    return tuple(note for note, holds in notes.items() if holds)
