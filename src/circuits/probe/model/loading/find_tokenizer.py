"""Find the tokenizer that belongs to a model.

A wrong tokenizer would give wrong results without any error, so in doubt the answer is that there is none. The model
then still works on token ids.
"""

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from circuits.errors import CircuitsError, one_line, require
from circuits.store import hub

TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    "spiece.model",
)


class TokenizerLookup(NamedTuple):
    """The outcome of looking for a tokenizer.

    Attributes:
        tokenizer: The tokenizer, or None.
        reason: Why there is none, such as that the hub cannot be reached. It is None if there is a tokenizer, or if the
            model simply came without one.
    """

    tokenizer: Any = None
    reason: str | None = None


def of_source(source: hub.Source) -> TokenizerLookup:
    """Look for the tokenizer in a model's folder or hub repository."""
    # Without its files, transformers would make up a tokenizer.
    if not any(source.has(file) for file in TOKENIZER_FILES):
        if source.hub_failure:  # Why the hub could not be asked, so that only its local cache was searched.
            return TokenizerLookup(reason=f"none is cached, and {source.hub_failure}")
        return TokenizerLookup()
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source.name, revision=source.revision, local_files_only=source.cached_only, trust_remote_code=False
    )
    has_ordinary_tokens = len(tokenizer) > len(tokenizer.all_special_ids)
    return TokenizerLookup(tokenizer if has_ordinary_tokens else None)


def of_loaded_model(name: str) -> TokenizerLookup:
    """Look for the tokenizer of a transformers model that the user has loaded, from its `name_or_path`.

    The model records neither its revision nor its subfolder. So the tokenizers of all revisions in the hub's cache, or
    of the folder and its subfolders, must agree. If they do not, the result has no tokenizer, and gives the reason.
    """
    if not name:
        return TokenizerLookup()
    try:
        revisions = [None] if os.path.isdir(name) else hub.cached_revisions(name)  # A folder has no revisions.
        if not revisions:
            return TokenizerLookup(reason="it is in no folder and not in the hub's cache, so its revision is not known")
        lookup, *other_revisions = [of_source(hub.locate(name, revision)) for revision in revisions]
        subfolders = [of_source(hub.locate(str(config.parent))) for config in Path(name).glob("*/config.json")]
    except (CircuitsError, OSError, ValueError) as error:  # The model itself is loaded, and works on token ids.
        return TokenizerLookup(reason=one_line(error))

    for other in other_revisions:
        if _encoding_rules(other.tokenizer) != _encoding_rules(lookup.tokenizer):
            return TokenizerLookup(
                reason="it does not say which revision it is, and the cached ones have different tokenizers"
            )
    for other in subfolders:
        if other.tokenizer is not None and _encoding_rules(other.tokenizer) != _encoding_rules(lookup.tokenizer):
            return TokenizerLookup(
                reason="it does not say which subfolder it is from, and they have different tokenizers"
            )
    return lookup


def from_argument(tokenizer: Any) -> Any:
    """Return the tokenizer for the user's `tokenizer=`: loaded from a name or a folder, or a copy of their object."""
    if isinstance(tokenizer, str | os.PathLike):
        return transformers.AutoTokenizer.from_pretrained(os.path.expanduser(tokenizer), trust_remote_code=False)
    require(
        isinstance(tokenizer, transformers.PreTrainedTokenizerBase),
        f"a tokenizer is one of transformers', a hub name or a folder, not a {type(tokenizer).__name__}",
    )
    return copy.deepcopy(tokenizer)


def _encoding_rules(tokenizer: Any) -> object:
    """Return all that decides the token ids of a text or a chat, in a form that can be compared."""
    if tokenizer is None:
        return None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else tokenizer.get_vocab()
    return rules, tokenizer.bos_token, tokenizer.chat_template
