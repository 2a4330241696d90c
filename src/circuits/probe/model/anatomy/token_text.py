"""Tokens as the text that was typed. A tokenizer may split a character, whose parts are no text of their own."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode


def token_bytes(tokenizer: Any, token: int) -> bytes:
    piece = tokenizer.convert_ids_to_tokens(token) or ""
    text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
    if "\ufffd" in text:
        if match := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", piece):
            return bytes.fromhex(match[1])
        if set(piece) <= _byte_of().keys():
            return bytes(map(_byte_of().get, piece))  # type: ignore[arg-type]
    # SentencePiece drops the space at the start of whatever it decodes.
    dropped = piece.startswith("▁") and not text.startswith(("▁", " " * (len(piece) - len(piece.lstrip("▁")))))
    return (" " * dropped + text).encode()


def joined(parts: Sequence[bytes]) -> tuple[str, ...]:
    """A character stands with the token in which it starts, so a token that only continues one is empty.

    A byte that belongs to no character is written like `\\xe6`.
    """
    whole = b"".join(parts)
    if whole.isascii():
        return tuple(part.decode() for part in parts)
    owners, spelled, at = [index for index, part in enumerate(parts) for _ in part], [""] * len(parts), 0
    for character in whole.decode(errors="surrogateescape"):
        own = character.encode(errors="surrogateescape")
        spelled[owners[at]] += own.decode(errors="backslashreplace")
        at += len(own)
    return tuple(spelled)


@cache
def _byte_of() -> dict[str, int]:
    """Byte-level tokenizers write each byte as a printable character."""
    return {character: byte for byte, character in bytes_to_unicode().items()}
