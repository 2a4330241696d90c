"""Token ids: which stands at position 0, which may appear in a probe, and text to ids and back."""

from collections.abc import Iterable
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Int

from circuits.errors import CircuitsError, require
from circuits.probe.model.anatomy import token_text, weight_matrices
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.bridge.origin import origin_of
from circuits.provenance import sha256

# The embeddings of tokens that training never saw stay bunched at the centre of all embeddings. A token
# counts as one of them when it is nearer the centre than this share of the median distance.
NEVER_TRAINED = 0.6
# A token this many nats below the best is banned, whether by minus infinity or by some large number.
BANNED = 5000.0


class Vocabulary:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.tokenizer = adapter, adapter.bridge.tokenizer
        self.size, self._bytes = adapter.d_vocab, cache(partial(token_text.token_bytes, self.tokenizer))
        if self.tokenizer is not None:
            self.size = min(self.size, len(self.tokenizer))
        own_bos = getattr(self.tokenizer, "bos_token_id", None)
        # Text gets a BOS as it does in the bridge's own `model(text)`.
        self.has_bos = bool(self._valid([own_bos]) and adapter.bridge.cfg.default_prepend_bos)
        self.appends_eos = bool(getattr(adapter.bridge.cfg, "tokenizer_appends_eos", False))
        # Probes always open with this token, since models treat position 0 unlike any other.
        self.first_token = self._valid([own_bos, adapter.config.get("bos_token_id"), 0])[0]

    @cached_property
    def ordinary(self) -> Int[np.ndarray, "token"]:
        """The ids that are not special, added, padding, banned or never trained."""
        special = [self.first_token, *(self.adapter.config.get(f"{kind}_token_id") for kind in ("bos", "eos", "pad"))]
        if self.tokenizer is not None:
            special += [*self.tokenizer.all_special_ids, *self.tokenizer.added_tokens_decoder]
        if (bias := weight_matrices.logit_bias(self.adapter)) is not None:
            special += (bias < bias.max() - BANNED).nonzero().flatten().tolist()
        ids = np.setdiff1d(np.arange(self.size), self._valid(special))
        require(len(ids), f"{self.adapter.name} has no ordinary tokens")
        embeddings = weight_matrices.embedding_table(self.adapter)
        centre = embeddings[: self.size].mean(0, dtype=torch.float32)
        distance = torch.cat([(rows - centre).norm(dim=-1) for rows in embeddings.split(1024)]).cpu().numpy()[ids]
        return ids[~(distance < NEVER_TRAINED * np.median(distance))]

    def tokenize(self, text: str) -> list[int]:
        """The text's own tokens, with nothing added."""
        if self.tokenizer is None:
            raise CircuitsError(self._why_no_text())
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        require(
            max(ids, default=0) < self.adapter.d_vocab, f"the text has a token that {self.adapter.name} cannot embed"
        )
        return ids

    def encode(self, text: str) -> list[int]:
        """The text's tokens after exactly one BOS, unless the model is given none."""
        ids = self.tokenize(text)
        return [self.first_token, *ids] if self.has_bos and ids[:1] != [self.first_token] else ids

    def tokenize_after(self, prompt: str, text: str) -> list[int]:
        """The tokens of `text` after a prompt. Alone, some tokenizers would mark its start as the start of a word.

        If the two would merge into one token, another ending that it cannot merge with stands in for the prompt's.
        """
        for before in (prompt, "\n", "0", "."):
            own, together = self.tokenize(before), self.tokenize(before + text)
            if together[: len(own)] == own and together[len(own) :]:
                return together[len(own) :]
        return self.tokenize(text)

    def passages(self, text: str, length: int) -> list[list[int]]:
        """The text cut into sequences of `length` tokens and a last, shorter one, each with its BOS."""
        opening = [self.first_token] * self.has_bos
        ids, room = self.encode(text)[len(opening) :], length - len(opening)
        return [opening + ids[start : start + room] for start in range(0, len(ids), room)]

    def token_texts(self, ids: Iterable[int]) -> tuple[str, ...]:
        """Tokens that follow each other. Joined, they are the text as it was typed."""
        if self.tokenizer is None:
            return tuple(str(int(token)) for token in ids)
        return token_text.joined([self._bytes(int(token)) for token in ids])

    def special_ids(self, kind: str) -> list[int]:
        """The ids that the tokenizer or the config gives to a `kind` of token, such as "pad"."""
        name = f"{kind}_token_id"
        return self._valid([getattr(self.tokenizer, name, None), self.adapter.config.get(name)])

    def sha256(self) -> str:
        """A hash of the tokenizer's pieces without its added tokens, which a fine-tune may have changed."""
        return sha256(sorted(self.tokenizer.get_vocab().keys() - self.tokenizer.get_added_vocab().keys()))

    def describe_first(self, token: int) -> dict[str, Any]:
        return {"id": int(token), "text": self.token_texts([token])[0]}

    def _why_no_text(self) -> str:
        message = f"{self.adapter.name} has no tokenizer, so it cannot read text"
        if reason := origin_of(self.adapter.bridge).no_tokenizer:
            message += f": {reason}"
        if self.adapter.config:
            message += ". Give it one with circuits.load(model, tokenizer=...)"
        return message

    def _valid(self, candidates: Iterable[Any]) -> list[int]:
        flat = [token for item in candidates for token in (item if isinstance(item, list) else [item])]
        return [token for token in flat if isinstance(token, int) and 0 <= token < self.size]
