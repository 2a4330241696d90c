"""Packs every head's attention pattern on one sequence into a string that is small enough to embed in an HTML page.

Attention is causal, so only each pattern's lower triangle is kept, at one byte a cell. `page/patterns.js` unpacks it.
"""

import base64
import zlib
from dataclasses import dataclass
from math import isqrt

import numpy as np

from circuits.probe.attention import patterns
from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.nodes import Head
from circuits.probe.tasks.generated.repeated_sequences import random_generator

ROWS_PAST_OFFSET = 6  # The rows that it takes to see the stripe of a head that looks a fixed distance back.

_TARGET_BYTES = 2 * 10**6  # For all heads together, before compression. It keeps a page at a few megabytes.
_MIN_TOKENS = 50  # Kept even where that takes more bytes, so that a pattern can still be seen.
_MAX_TOKENS = 128  # More would be too small to read.
_MAX_UNPACKED_BYTES = 100 * _TARGET_BYTES  # Bounds the memory that a damaged saved report can take.
_LOOKAHEAD_TOKENS = 3  # A character is at most four bytes, so it ends within three tokens after its first.


@dataclass(frozen=True)
class EmbeddedPatterns:
    """Every head's attention pattern on the start of one sequence.

    Attributes:
        title: What the page calls the sequence.
        tokens: The text of each token that the patterns cover.
        total: The number of tokens in the whole sequence.
        cells: Each head's lower triangle, row by row, with attention from 0 to 1 as a byte from 0 to 255. The heads
            are ordered by layer. The bytes are compressed with zlib, and then encoded in base64.
    """

    title: str
    tokens: tuple[str, ...]
    total: int
    cells: str

    @property
    def quote(self) -> str:
        """The tokens as running text. If all are numbers, as bare token ids are, they get spaces between them."""
        separator = " " if all(token.isdigit() for token in self.tokens) else ""
        return separator.join(self.tokens)

    def decompressed_cells(self) -> str:
        """Return `cells` in base64 without the compression, which is how the page's script reads them."""
        decompressed = zlib.decompressobj().decompress(base64.b64decode(self.cells), _MAX_UNPACKED_BYTES)
        return base64.b64encode(decompressed).decode()


def random_ids_to_show(vocabulary: Vocabulary, scores: HeadScores, seed: int) -> list[int]:
    """Return a short sequence with a repeat, and then as many new tokens as it takes to see every head's offset."""
    ids = patterns.repeated_ids(vocabulary, seed)
    farthest_offset = max(row["offset"] or 0 for row in scores._rows())
    length = min(farthest_offset + ROWS_PAST_OFFSET + 1, vocabulary.context)  # The 1 is for the first token.
    unused = random_generator(seed, "show").permutation(np.setdiff1d(vocabulary.ordinary_ids, ids))
    return ids + unused[: max(0, length - len(ids))].tolist()


def embed_patterns(vocabulary: Vocabulary, title: str, ids: list[int]) -> EmbeddedPatterns:
    """Run a model on the start of the token `ids`, and pack every head's attention pattern.

    `vocabulary` holds the model's tokenizer, and the model itself as its `adapter`. The more heads a model has, the
    fewer tokens are kept.
    """
    adapter = vocabulary.adapter
    # A lower triangle has about n_tokens² / 2 cells.
    affordable_tokens = isqrt(2 * _TARGET_BYTES // (adapter.n_layers * adapter.n_heads))
    n_tokens = min(int(np.clip(affordable_tokens, _MIN_TOKENS, _MAX_TOKENS)), adapter.n_ctx, len(ids))
    pattern_of_head = patterns.record_patterns(vocabulary, adapter.heads, ids[:n_tokens]).patterns

    no_attention = np.zeros((n_tokens, n_tokens))  # Where a layer has no heads, or fewer than the widest.
    lower_triangle = np.tril_indices(n_tokens)
    triangles = [
        pattern_of_head.get(str(Head(layer, head)), no_attention)[lower_triangle]
        for layer, head in np.ndindex(adapter.n_layers, adapter.n_heads)
    ]
    cells = np.rint(255 * np.array(triangles).clip(0, 1)).astype(np.uint8)
    packed = base64.b64encode(zlib.compress(cells.tobytes())).decode()

    # The last token may hold only the start of a character, so the next few are decoded with it.
    tokens = vocabulary.token_texts(ids[: n_tokens + _LOOKAHEAD_TOKENS])[:n_tokens]
    return EmbeddedPatterns(title, tokens, total=len(ids), cells=packed)
