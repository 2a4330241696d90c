"""Tokenises the user's documents, and splits them into windows that each fit the model's context.

A window is one input to the model: BOS and the next `context` − 1 tokens of one document. Windows do not overlap, and
documents never share one, so a document's last window is usually shorter.
"""

import hashlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuits import memory, progress
from circuits.errors import require
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.tasks.files.texts import Piece
from circuits.probe.tasks.text.stream_tokenizer import tokenize_pieces

# The memory that a later analysis of these windows needs for each token: a row in its table of results, that row again
# in a DataFrame, and the temporary arrays of its summary.
BYTES_PER_TOKEN = 200
_TOKENS_PER_MEMORY_CHECK = 10**5  # Asking for the free memory is too slow to do for every short document.


@dataclass(frozen=True)
class Windows:
    """The token ids of a text's windows, stored end to end.

    Attributes:
        ids: The tokens of all windows, each window with its BOS.
        boundaries: Where the windows start, and where the last one ends. Window w is
            `ids[boundaries[w] : boundaries[w + 1]]`.
        document: For each window, the index of its document in `names`.
        names: The documents' names, such as "book.txt" or "rows.csv:12".
        text_tokens: How many tokens of the text there are, not counting each window's BOS.
        is_truncated: Whether the text goes on past the tokens that were read.
    """

    ids: Int[np.ndarray, "token"]
    boundaries: Int[np.ndarray, "window+1"]
    document: Int[np.ndarray, "window"]
    names: tuple[str, ...]
    text_tokens: int
    is_truncated: bool

    def __len__(self) -> int:
        return len(self.document)

    @property
    def lengths(self) -> Int[np.ndarray, "window"]:
        return np.diff(self.boundaries)

    def span(self, window: int) -> slice:
        """Return the slice of `ids` that holds a window."""
        return slice(self.boundaries[window], self.boundaries[window + 1])

    def padded(self, windows: Iterable[int]) -> Int[Tensor, "window pos"]:
        """Return these windows as one batch, padded on the right with token 0."""
        sequences = [torch.from_numpy(self.ids[self.span(window)]).long() for window in windows]
        return pad_sequence(sequences, batch_first=True)

    def sha256(self) -> str:
        """Return a hash of the tokens and of where the windows start, which is the same on every machine."""
        return hashlib.sha256(self.ids.astype("<i4").tobytes() + self.boundaries.astype("<i8").tobytes()).hexdigest()


def split_into_windows(
    vocabulary: Vocabulary, pieces: Iterable[Piece], context: int, max_tokens: int | None = None
) -> Windows:
    """Tokenise documents, which come as pieces (blocks of text), and split them into windows of `context` tokens.

    At most `max_tokens` of the text are kept, and little is read past them. For a model that takes no BOS, a window
    holds `context` tokens of the text.
    """
    bos = [vocabulary.first_token] if vocabulary.has_bos else []
    builder = _WindowBuilder(bos, context)
    n_tokens = 0
    next_memory_check = 0
    is_truncated = False
    with progress.step("Reading the text", max_tokens) as advance:
        for block in tokenize_pieces(vocabulary, pieces):
            tokens = block.tokens
            if block.starts_document and tokens[:1] == bos:  # The user typed a BOS, and the window adds one anyway.
                tokens = tokens[1:]
            if max_tokens is not None and n_tokens + len(tokens) > max_tokens:
                tokens = tokens[: max_tokens - n_tokens]
                is_truncated = True
            n_tokens += len(tokens)
            if n_tokens >= next_memory_check:
                memory.require_room(BYTES_PER_TOKEN * n_tokens, f"the table of {n_tokens:,} tokens (see max_tokens)")
                next_memory_check = (n_tokens // _TOKENS_PER_MEMORY_CHECK + 1) * _TOKENS_PER_MEMORY_CHECK
            if block.starts_document:
                builder.close_window()
                if tokens:
                    builder.document_names.append(block.document_name)
            builder.add(tokens)
            advance(len(tokens))
            if is_truncated:
                break
    # The first token of a window is never predicted, so there must be more tokens than windows.
    require(len(builder.ids) > len(builder.window_starts), "the text has no token to predict")
    return Windows(
        ids=np.asarray(builder.ids),
        boundaries=np.append(builder.window_starts, len(builder.ids)),
        document=np.asarray(builder.window_documents),
        names=tuple(builder.document_names),
        text_tokens=n_tokens,
        is_truncated=is_truncated,
    )


class _WindowBuilder:
    """Fills windows with tokens as they arrive. It keeps them in arrays, which take far less memory than lists."""

    def __init__(self, bos: list[int], context: int) -> None:
        self.ids = array("i")
        self.window_starts = array("q")
        self.window_documents = array("i")
        self.document_names: list[str] = []
        self._bos = bos  # Empty for a model that takes none.
        self._context = context
        self._room = 0  # How many more tokens fit in the last window.

    def close_window(self) -> None:
        """Make the next token start a new window, even if the last one is not full."""
        self._room = 0

    def add(self, tokens: list[int]) -> None:
        """Append tokens of the last document in `document_names`, and start a new window whenever one is full."""
        start = 0
        while start < len(tokens):
            if self._room == 0:
                self.window_starts.append(len(self.ids))
                self.window_documents.append(len(self.document_names) - 1)
                self.ids.extend(self._bos)
                self._room = self._context - len(self._bos)
            fitting = tokens[start : start + self._room]
            self.ids.extend(fitting)
            start += len(fitting)
            self._room -= len(fitting)
