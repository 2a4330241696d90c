"""Finding the tokenizer that belongs to a model."""

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from circuits.errors import CircuitsError, one_line, require
from circuits.store import hub

_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    "spiece.model",
)


class Found(NamedTuple):
    """A tokenizer; or None, with the reason if that is more than that the model came without one."""

    tokenizer: Any = None
    reason: str | None = None


def of_source(source: hub.Source) -> Found:
    """The tokenizer in a folder or a repository. Without its files, transformers would make one up."""
    if not any(map(source.has, _FILES)):
        return Found(reason=source.hub_trouble and f"none is cached, and {source.hub_trouble}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source.name, revision=source.revision, local_files_only=source.cached_only, trust_remote_code=False
    )
    return Found(tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None)


def of_loaded_model(name: str) -> Found:
    """The tokenizer of a transformers model whose `name_or_path` this is.

    The model records neither its revision nor its subfolder, so the tokenizers of all that it may be must agree.
    """
    if not name:
        return Found()
    try:
        revisions = [None] if os.path.isdir(name) else hub.cached_revisions(name)
        if not revisions:
            return Found(reason="it is in no folder and not in the hub's cache, so its revision is not known")
        first, *others = (of_source(hub.locate(name, revision)) for revision in revisions)
        subfolders = [of_source(hub.locate(str(config.parent), None)) for config in Path(name).glob("*/config.json")]
    except (CircuitsError, OSError, ValueError) as error:  # The model itself is here, and works in token ids.
        return Found(reason=one_line(error))
    if any(_behaviour(other.tokenizer) != _behaviour(first.tokenizer) for other in others):
        return Found(reason="it does not say which revision it is, and the cached ones have different tokenizers")
    if any(other.tokenizer and _behaviour(other.tokenizer) != _behaviour(first.tokenizer) for other in subfolders):
        return Found(reason="it does not say which subfolder it is from, and they have different tokenizers")
    return first


def given(tokenizer: Any) -> Any:
    """A private copy of the caller's tokenizer, or the one of that name or folder."""
    if isinstance(tokenizer, str | os.PathLike):
        return transformers.AutoTokenizer.from_pretrained(os.path.expanduser(tokenizer), trust_remote_code=False)
    require(
        isinstance(tokenizer, transformers.PreTrainedTokenizerBase),
        f"a tokenizer is one of transformers', a hub name or a folder, not a {type(tokenizer).__name__}",
    )
    return copy.deepcopy(tokenizer)


def _behaviour(tokenizer: Any) -> object:
    """What decides the ids of a text or a chat."""
    if tokenizer is None:
        return None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else tokenizer.get_vocab()
    return rules, tokenizer.bos_token, tokenizer.chat_template
