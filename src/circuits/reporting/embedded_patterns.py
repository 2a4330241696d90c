"""Every head's attention on one sequence, small enough to go into a page."""

import base64
import zlib
from dataclasses import dataclass
from math import isqrt

import numpy as np

from circuits.probe.attention import patterns
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.nodes import Head

FEWEST_TOKENS, MOST_TOKENS, _BYTES = 48, 128, 2 * 10**6


@dataclass(frozen=True)
class View:
    """`tokens` are the first of so many in `total`. `cells` holds each head's lower triangle, at one byte a cell."""

    title: str
    tokens: tuple[str, ...]
    total: int
    cells: str

    def unpacked(self) -> str:
        """As the page's script reads it."""
        return base64.b64encode(zlib.decompressobj().decompress(base64.b64decode(self.cells), 100 * _BYTES)).decode()


def view(vocabulary: Vocabulary, title: str, ids: list[int]) -> View:
    """A model of many heads gets fewer tokens."""
    adapter = vocabulary.adapter
    size = int(np.clip(isqrt(2 * _BYTES // (adapter.n_layers * adapter.n_heads)), FEWEST_TOKENS, MOST_TOKENS))
    size = min(size, adapter.n_ctx, len(ids))
    found, nothing = patterns.record_patterns(vocabulary, adapter.heads, ids[:size]).patterns, np.zeros((size, size))
    every = (found.get(str(Head(*at)), nothing) for at in np.ndindex(adapter.n_layers, adapter.n_heads))
    cells = np.rint(255 * np.array([one[np.tril_indices(size)] for one in every]).clip(0, 1)).astype(np.uint8)
    packed = base64.b64encode(zlib.compress(cells.tobytes())).decode()
    return View(
        title, vocabulary.token_texts(ids[: size + 3])[:size], len(ids), packed
    )  # A character may go on past the cut.
