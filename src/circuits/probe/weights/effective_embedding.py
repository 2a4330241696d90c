"""What a head reads of a token: its *effective embedding*, and the sizes by which the model's norms divide it.

A head past layer 0 does not see a token's row of W_E alone. It also sees what the first layer made of it, and in GPT-2
that is nearly all that it reads (McDougall et al. 2023, "Copy Suppression"). So the model is run on `BOS, token`:

- The effective embedding is the residual stream at the token after layer 0, minus its mean over tokens. The mean takes
  away what all tokens share, such as the position, the biases, and what attention copied from the BOS.
- For a head in layer 0, it is the stream before that layer, minus its mean.
- A head reads it through its layer's norm, as if the stream held nothing else.

What a head writes is only a part of a later norm's input, so it is never divided by its own size: that would make a
weak head look as strong as any. Such a norm is held at a typical scale, which is a median over tokens.
"""

from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import memory
from circuits.probe.engine.driver import Driver
from circuits.probe.model.anatomy import folding, residual_sum
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Activations, Site
from circuits.probe.model.running import memory_estimates
from circuits.probe.nodes import Head

EMBEDDINGS = ("effective", "raw")
# The mean and the medians are taken over a fixed sample, so that a table's entry does not depend on its other tokens.
_TOKENS_FOR_MEAN = 1000
_TOKENS_FOR_SCALES = 128  # Fewer, since these run through every layer.
_LENGTH = 2  # The BOS and the token.


Embedded = Float[Tensor, "2 token d_model"]  # What layer 0 reads of each token, and what all later layers read.


def for_layer(layer: int, both: Float[Tensor, "2 ..."]) -> Float[Tensor, "..."]:
    """Pick what belongs to a layer from a pair, whose first is for layer 0 and whose second is for all later ones."""
    return both[min(layer, 1)]


class TokenEmbeddings:
    """The vectors that stand for tokens in the residual stream, and the norms' scales, for one call of an analysis.

    Attributes:
        kind: "effective", or "raw" for the rows of W_E in every layer.
    """

    def __init__(self, vocabulary: Vocabulary, kind: str) -> None:
        self.kind = kind
        self.adapter = vocabulary.adapter
        self._bos = vocabulary.first_token
        self._sample = torch.from_numpy(np.random.default_rng(0).permutation(vocabulary.ordinary_ids))

    def of(self, tokens: Int[Tensor, "token"]) -> Embedded:
        """Return the tokens' embeddings, both for layer 0 and for the later layers. `for_layer` picks one."""
        if self.kind == "raw":
            return self.adapter.embeddings(tokens).float().expand(2, -1, -1)
        return self._streams(tokens) - self._sample_streams.mean(1, keepdim=True)

    def normalised(self, layer: int, embedded: Embedded) -> Float[Tensor, "token d_model"]:
        """Return the embeddings as a layer reads them: each divided by its scale in the norm before attention."""
        stream = self._carried_to(layer, embedded)
        scales = folding.norm(self.adapter, "pre", layer).scale(stream)
        return stream / scales.where(scales > 0, 1)[:, None]

    def input_factor(self, layer: int) -> float:
        """Return the division that `normalised` gives a typical embedding, for all else that a layer reads."""
        stream = self._carried_to(layer, self.of(self._sample[:_TOKENS_FOR_SCALES]))
        return 1 / _median(folding.norm(self.adapter, "pre", layer).scale(stream))

    def head_norm_factor(self, into: str, head: Head) -> float:
        """Return the division by a norm on a head's "q", "k" or "v", which `folding.input_weights` leaves out."""
        norm = folding.qkv_norms(self.adapter).get((into, head.layer))
        if norm is None:
            return 1.0
        vectors = self._run[into, head.layer]  # [token, head, d_head]. Keys and values have a `head` for each group.
        if norm.spans_more_than(vectors.shape[-1]):
            return 1 / _median(norm.scale(vectors.flatten(1)))
        group = head.head * vectors.shape[1] // self.adapter.layers[head.layer].n_heads
        return 1 / _median(norm.scale(vectors[:, group]))

    def output_factor(self, layer: int) -> float:
        """Return the division by a norm after a layer's attention, which `folding.output_weights` leaves out."""
        return 1 / _median(folding.post_norm_scale(self.adapter, layer, self._run["z", layer][None]))

    def logit_factor(self) -> float:
        """Return the division by the final norm, which `folding.token_directions` leaves out."""
        final_stream = self._run["resid_post", self.adapter.n_layers - 1]
        return 1 / _median(folding.norm(self.adapter, "final").scale(final_stream))

    def _carried_to(self, layer: int, embedded: Embedded) -> Float[Tensor, "token d_model"]:
        """Return a layer's embeddings, times the constants that some models have on the skip connections before it."""
        taken_before_layer = 0 if self.kind == "raw" else min(layer, 1)
        skips = residual_sum.multipliers(self.adapter).between(("resid", taken_before_layer), ("resid", layer))
        return for_layer(layer, embedded) * skips

    def _streams(self, tokens: Int[Tensor, "token"]) -> Embedded:
        """Return the residual stream before and after layer 0. No other layer is run."""
        sites = [("resid", 0), ("resid_post", 0)]
        recorded = self._record(tokens, sites, stop=1)
        return torch.stack([recorded[site].float() for site in sites])

    @cached_property
    def _sample_streams(self) -> Embedded:
        return self._streams(self._sample[:_TOKENS_FOR_MEAN])

    @cached_property
    def _run(self) -> Activations:
        """The inputs of the norms that are held at a typical scale, for a sample of tokens."""
        sites = [*folding.qkv_norms(self.adapter), *self.adapter.sites("z"), ("resid_post", self.adapter.n_layers - 1)]
        return self._record(self._sample[:_TOKENS_FOR_SCALES], sites)

    @memory.retried_in_smaller_batches
    def _record(self, tokens: Int[Tensor, "token"], sites: list[Site], stop: int | None = None) -> Activations:
        """Run `BOS, token` for each token, and return the activations at the token's position."""
        adapter = self.adapter
        driver = Driver(adapter)
        sequences = torch.stack([torch.full_like(tokens, self._bos), tokens], dim=1)

        def bytes_for(length: int) -> int:
            recorded = memory_estimates.activation_bytes(adapter, sites, length)
            return memory_estimates.run_bytes(adapter, length) + recorded

        batches = [
            driver.run(sequences[indices], record=sites, stop=stop).activations
            for indices in driver.batches(np.full(len(tokens), _LENGTH), bytes_for)
        ]
        return {site: torch.cat([batch[site][:, -1] for batch in batches]) for site in sites}


def _median(scales: Float[Tensor, "..."]) -> float:
    """Return the median scale, or 1 in place of 0: an input of zeros stays zero whatever it is divided by."""
    median = float(scales.median())
    return median if median > 0 else 1.0
