"""A model's tokens: text to ids and back, the token at position 0, and the tokens that random sequences may use."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int

from circuits.errors import CircuitsError, require
from circuits.probe.model.anatomy import token_text, weight_matrices
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.bridge.origin import origin_of
from circuits.provenance import sha256

# The embeddings of tokens that training never saw stay bunched at the centre of all embeddings. A token
# counts as one of them when it is nearer the centre than this share of the median distance.
_UNTRAINED_DISTANCE = 0.6
# A token is banned if its bias in b_U is this many nats below the largest. Models use −∞ or a large negative number.
BANNED_LOGIT_GAP = 5000.0
_TOKENS_AT_ONCE = 1024  # Embeddings that are centred together, so that the table is never copied whole.


class Vocabulary:
    """The tokens of a model, which may have no tokenizer.

    Attributes:
        adapter: The model. A function that is given a `Vocabulary` reaches the model through it.
        size: The number of ids that both the model and its tokenizer have.
        has_bos: Whether text gets a BOS token, as it does in TransformerLens's `model(text)`.
        appends_eos: Whether the tokenizer ends each text with an EOS token.
        first_token: The BOS token, or 0 if there is none. Generated sequences always open with it, since models treat
            position 0 unlike any other.
        context: The greatest length of a probe sequence.
        settings: What a result's provenance records of the probes' ids and context, if they are not the default.
        notes: Sentences that say how the probes were narrowed, and why.
        too_few_known: The only ids that the model knows, if they are too few to make probes of.

    `known_tokens.probe_vocabulary` gives a copy for random sequences, with `ordinary_ids`, `first_token` and `context`
    narrowed to what the model can handle. Text is not encoded with that copy.
    """

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.tokenizer = adapter.bridge.tokenizer
        self.size = adapter.d_vocab if self.tokenizer is None else min(adapter.d_vocab, len(self.tokenizer))
        tokenizer_bos = getattr(self.tokenizer, "bos_token_id", None)
        self.has_bos = bool(self._valid_ids([tokenizer_bos])) and bool(adapter.bridge.cfg.default_prepend_bos)
        self.appends_eos = bool(getattr(adapter.bridge.cfg, "tokenizer_appends_eos", False))
        self.first_token = self._valid_ids([tokenizer_bos, adapter.config.get("bos_token_id"), 0])[0]
        self.context = adapter.n_ctx
        self.settings: dict[str, Any] = {}
        self.notes: tuple[str, ...] = ()
        self.too_few_known: tuple[int, ...] = ()
        self._token_bytes = cache(partial(token_text.token_bytes, self.tokenizer))

    @cached_property
    def ordinary_ids(self) -> Int[np.ndarray, "token"]:
        """The ids that are not special, added, padding, banned or never trained."""
        excluded = [self.first_token, *(self.adapter.config.get(f"{kind}_token_id") for kind in ("bos", "eos", "pad"))]
        if self.tokenizer is not None:
            excluded += [*self.tokenizer.all_special_ids, *self.tokenizer.added_tokens_decoder]
        bias = weight_matrices.logit_bias(self.adapter)
        if bias is not None:
            excluded += (bias < bias.max() - BANNED_LOGIT_GAP).nonzero().flatten().tolist()
        ids = np.setdiff1d(np.arange(self.size), self._valid_ids(excluded))
        require(len(ids), f"{self.adapter.name} has no ordinary tokens")

        distances = self.distances_from_centre[ids]
        untrained = distances < _UNTRAINED_DISTANCE * np.median(distances)
        return ids[~untrained]

    @cached_property
    def distances_from_centre(self) -> Float[np.ndarray, "token"]:
        """Each id's distance from the mean embedding."""
        embeddings = weight_matrices.embedding_table(self.adapter)
        centre = embeddings[: self.size].mean(0, dtype=torch.float32)
        return torch.cat([(rows - centre).norm(dim=-1) for rows in embeddings.split(_TOKENS_AT_ONCE)]).cpu().numpy()

    def tokenize(self, text: str) -> list[int]:
        """Return the ids of a text, with no special token added."""
        if self.tokenizer is None:
            raise CircuitsError(self.no_tokenizer_message())
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        require(
            max(ids, default=0) < self.adapter.d_vocab, f"the text has a token that {self.adapter.name} cannot embed"
        )
        return ids

    def token_offsets(self, text: str) -> list[tuple[int, int]]:
        """Return where each token of `tokenize(text)` starts and stops. Without a tokenizer, the text is ids."""
        if self.tokenizer is None:
            return [number.span() for number in re.finditer("[0-9]+", text)]
        require(self.tokenizer.is_fast, f"the tokenizer of {self.adapter.name} does not say where its tokens stand")
        return self.tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=True)[
            "offset_mapping"
        ]

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text after a BOS token, unless the model takes none or the text starts with one."""
        return self.with_bos(self.tokenize(text))

    def with_bos(self, ids: Sequence[int]) -> list[int]:
        """Return ids after a BOS token, unless the model takes none or they start with one."""
        if self.has_bos and list(ids[:1]) != [self.first_token]:
            return [self.first_token, *ids]
        return list(ids)

    def require_ids(self, name: str, ids: Iterable[int]) -> None:
        """Refuse a user's ids unless the model can embed them all. `name` is what the error calls them."""
        d_vocab = self.adapter.d_vocab
        outside = next((token for token in ids if not 0 <= token < d_vocab), None)
        require(outside is None, f"token ids must be from 0 to {d_vocab - 1}, and {name} holds {outside}")

    def tokenize_after(self, prompt: str, text: str) -> list[int]:
        """Return the ids that `text` has when it continues a prompt.

        Given the text alone, some tokenizers would mark its start as the start of a word. If the text would merge with
        the prompt's last token, it is tokenized after a newline, "0" or "." instead, or failing those, alone.
        """
        for prefix in (prompt, "\n", "0", "."):
            prefix_ids = self.tokenize(prefix)
            ids = self.tokenize(prefix + text)
            if ids[: len(prefix_ids)] == prefix_ids and len(ids) > len(prefix_ids):
                return ids[len(prefix_ids) :]
        return self.tokenize(text)

    def token_texts(self, ids: Iterable[int]) -> tuple[str, ...]:
        """Return the text of each token of a sequence, or its id if there is no tokenizer.

        The texts join up to what was typed. A character that spans tokens goes with the first of them.
        """
        if self.tokenizer is None:
            return tuple(str(int(token)) for token in ids)
        return token_text.decode_each([self._token_bytes(int(token)) for token in ids])

    def joinable_texts(self, ids: Iterable[int]) -> tuple[str, ...]:
        """Return `token_texts` for joining into running text. Without a tokenizer, each id has a space before it."""
        texts = self.token_texts(ids)
        return tuple(f" {text}" for text in texts) if self.tokenizer is None else texts

    def special_ids(self, kind: str) -> list[int]:
        """Return the ids that the tokenizer or the config gives to a `kind` of token, such as "pad"."""
        name = f"{kind}_token_id"
        return self._valid_ids([getattr(self.tokenizer, name, None), self.adapter.config.get(name)])

    def sha256(self) -> str | None:
        """Hash the tokenizer's vocabulary without its added tokens, which a fine-tune may have changed."""
        if self.tokenizer is None:
            return None
        return sha256(sorted(self.tokenizer.get_vocab().keys() - self.tokenizer.get_added_vocab().keys()))

    def describe_token(self, token: int) -> dict[str, Any]:
        """Return a token's id and text, as a result records the token at position 0."""
        return {"id": int(token), "text": self.token_texts([token])[0]}

    def no_tokenizer_message(self) -> str:
        """Say that the model cannot read text, and what the user can do about it."""
        message = f"{self.adapter.name} has no tokenizer, so it cannot read text"
        if reason := origin_of(self.adapter.bridge).no_tokenizer_reason:
            message += f": {reason}"
        if self.adapter.config:  # The model is from transformers, and not built by hand or trained here.
            return f"{message}. Give it one with circuits.load(model, tokenizer=...), or give token ids"
        return f"{message}. Give token ids"

    def _valid_ids(self, settings: Iterable[Any]) -> list[int]:
        """Collect the ids of this vocabulary from settings, each of which may be an id, a list of ids or None."""
        candidates = []
        for setting in settings:
            candidates += setting if isinstance(setting, list) else [setting]
        return [token for token in candidates if isinstance(token, int) and 0 <= token < self.size]
