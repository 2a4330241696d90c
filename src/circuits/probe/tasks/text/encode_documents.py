"""Turns the user's documents, which are text or token ids, into the tokens that one model reads.

Documents are read before the model is loaded, so `for_model` settles what depends on it:

- A model with a tokenizer reads text as text, and ids as ids. Ids get a BOS wherever text would.
- A model without one reads ids, and no BOS is added. Text must then be ids that are written out, a document a line.
- A row of a data set may have both text and ids. The ids are used only by a model without a tokenizer.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from circuits.errors import CircuitsError, warn
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.tasks.files import texts, token_ids
from circuits.probe.tasks.files.texts import Piece, ShortText
from circuits.provenance import sha256

_PADDING_RUN = 3  # So many pad or EOS tokens in a row, at an end of a document, are probably padding.
_MIN_SUSPECT_NUMBERS = 8  # A text of so many numbers, and nothing else, was probably meant as ids.
_SUSPECT_CHARACTERS = 200  # The numbers are counted in so much of its start.


@dataclass(frozen=True)
class EncodedText:
    """The tokens of a short text.

    Attributes:
        sequences: The ids of each document, after a BOS if the model takes one. Documents that were joined are one.
        n_bos: 1 if the sequences open with a BOS, and otherwise 0.
        sha256: A hash of what the user gave. For text, it is the same under any tokenizer.
    """

    sequences: list[list[int]]
    n_bos: int
    sha256: str

    def passages(self, length: int) -> list[list[int]]:
        """Cut each sequence into passages of `length` tokens, counting a BOS in each. Its last may be shorter."""
        step = length - self.n_bos
        return [
            ids[: self.n_bos] + ids[start : start + step]
            for ids in self.sequences
            for start in range(self.n_bos, len(ids), step)
        ]


def encode(vocabulary: Vocabulary, text: ShortText) -> EncodedText:
    """Tokenise a short text. The text of a file or a table is joined, with an empty line between its documents."""
    contents = [document.text or document.ids for document in whole_documents(vocabulary, text)]
    strings = [content for content in contents if isinstance(content, str)]
    if text.is_one_source and len(strings) == len(contents):
        contents = ["\n\n".join(strings)]
    sequences = [
        vocabulary.encode(content) if isinstance(content, str) else vocabulary.with_bos(content) for content in contents
    ]
    return EncodedText(sequences, n_bos=int(vocabulary.has_bos), sha256=sha256(*contents))


def whole_documents(vocabulary: Vocabulary, text: ShortText) -> list[Piece]:
    """Return a piece for each document as this model reads it, with either text or ids."""
    return texts.merged(for_model(vocabulary, text.documents))


def for_model(vocabulary: Vocabulary, pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Yield pieces that have either text that the model can tokenise, or ids that are in its vocabulary."""
    if vocabulary.tokenizer is None:
        pieces = _as_ids(vocabulary, pieces)
    for piece in pieces:
        if piece.text:
            if piece.starts_document:
                warn_if_meant_as_ids(vocabulary, piece.text)
            yield piece._replace(ids=())
        else:
            vocabulary.require_ids(piece.name, piece.ids)
            warn_if_padded(vocabulary, piece.ids)
            yield piece


def warn_if_meant_as_ids(vocabulary: Vocabulary, text: str) -> None:
    """Warn of a text that is nothing but numbers, which a model with a tokenizer reads digit by digit."""
    n_numbers = len(text[:_SUSPECT_CHARACTERS].replace(",", " ").split())
    if n_numbers >= _MIN_SUSPECT_NUMBERS and token_ids.is_written_out(text):
        warn(
            f"a text of only numbers is read as text, since {vocabulary.adapter.name} has a tokenizer. If they are "
            "token ids, give them as lists, in Python or in a JSON file"
        )


def warn_if_padded(vocabulary: Vocabulary, ids: Sequence[int]) -> None:
    """Warn of ids that begin or end in a run of the pad or the EOS token."""
    ends = (list(ids[:_PADDING_RUN]), list(ids[-_PADDING_RUN:]))
    for token in {*vocabulary.special_ids("pad"), *vocabulary.special_ids("eos")}:
        if [token] * _PADDING_RUN in ends:
            warn(f"the ids seem to be padded with {token}, which is read as text: give their attention_mask with them")


def _as_ids(vocabulary: Vocabulary, pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Yield pieces of ids for a model without a tokenizer. Text without ids of its own is read as numbers."""
    for first_piece, document in texts.by_document(pieces):
        if first_piece.ids:
            yield from (piece._replace(text="") for piece in document if piece.ids)
            continue
        if not token_ids.starts_with_a_number(first_piece.text):
            raise CircuitsError(vocabulary.no_tokenizer_message())
        yield from texts.pieces_of_numbers(first_piece.name, (piece.text for piece in document))
