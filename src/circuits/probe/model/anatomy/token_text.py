"""The text of each token, such that the texts join up to what was typed.

A tokenizer's `decode` cannot give this. A token may hold only some bytes of a character, which decode to "\\ufffd", and
SentencePiece drops a leading space. `tokenizers.decoders.DecodeStream` drops that space too, and gives nothing for an
incomplete character at the end. So tokens are turned into bytes, and the bytes of a sequence are decoded together.
"""

import re
from collections.abc import Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

# Byte-level tokenizers, such as GPT-2's, spell each byte as a printable character.
_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """Return the UTF-8 bytes that a token stands for, which need not be whole characters."""
    piece = tokenizer.convert_ids_to_tokens(token) or ""  # An id without a token gives None.
    text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
    if "\ufffd" in text:  # The token holds part of a character.
        if byte_fallback := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", piece):
            return bytes.fromhex(byte_fallback[1])
        if all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
    # SentencePiece spells a space as "▁", and drops the first one of whatever it decodes.
    leading_spaces = " " * (len(piece) - len(piece.lstrip("▁")))
    if leading_spaces and not text.startswith((leading_spaces, "▁")):
        text = " " + text
    return text.encode()


def decode_each(tokens: Sequence[bytes]) -> tuple[str, ...]:
    """Decode consecutive tokens, each to the characters that start in it. One that only continues a character is "".

    A byte that belongs to no character is written like `\\xe6`.
    """
    text_bytes = b"".join(tokens)
    if text_bytes.isascii():
        return tuple(token.decode() for token in tokens)
    token_of_byte = [index for index, token in enumerate(tokens) for _ in token]
    texts = [""] * len(tokens)
    offset = 0
    for character in text_bytes.decode(errors="surrogateescape"):
        character_bytes = character.encode(errors="surrogateescape")
        texts[token_of_byte[offset]] += character_bytes.decode(errors="backslashreplace")
        offset += len(character_bytes)
    return tuple(texts)
