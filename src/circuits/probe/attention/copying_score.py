"""The copying score: how much a head directly raises the logits of the tokens that it attends to.

At one query position it is

    Σ over keys of pattern[query, key] · (the head's direct effect on the logit of the key's token)

The direct effect is z · W_O · W_U[token], divided by the final norm's scale. It is linear in W_U[token], so the sum
over keys is taken first, in the head's d_head dimensions, and is then dotted with z.
"""

from functools import partial

from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from circuits.probe.model.anatomy import folding
from circuits.probe.model.bridge.adapter import Adapter, Site
from circuits.probe.model.pytorch.temporary_hooks import Hook


class CopyingScore:
    """Measures the copying score on one batch of sequences: run the model with `hooks()`, then read `logits()`.

    Long sequences may be run in chunks of queries, with a KV cache. `logits()` is then about the latest chunk.
    """

    def __init__(self, adapter: Adapter, tokens: Int[Tensor, "batch pos"]) -> None:
        self.adapter = adapter
        # [batch, pos, d_model]: W_U[token] minus the mean over the vocabulary, with the final norm's gain folded in.
        self.logit_directions = folding.token_directions(adapter, tokens)
        self.logit_directions[:, 0] = 0  # Idle heads attend to the first token, and that is not copying.
        # These three are by layer. A first factor is the side of the dot product that waits for the other side.
        self.z_directions: dict[int, Float[Tensor, "batch head key d_head"]] = {}
        self.first_factors: dict[int, Float[Tensor, "batch head query d_head"]] = {}
        self.unscaled_logits: dict[int, Float[Tensor, "batch head query"]] = {}

    def hooks(self) -> list[tuple[Site, Hook]]:
        layers = [layer for _, layer in self.adapter.sites("z")]
        hooks: list[tuple[Site, Hook]] = [(("resid_post", self.adapter.n_layers - 1), self._on_final_resid)]
        hooks += [(("pattern", layer), partial(self._on_pattern, layer)) for layer in layers]
        hooks += [(("z", layer), partial(self._on_z, layer)) for layer in layers]
        return hooks

    def logits(self) -> dict[int, Float[Tensor, "batch head query"]]:
        """Return the copying scores of the latest run, by layer."""
        return {layer: logits / self.final_scale[:, None] for layer, logits in self.unscaled_logits.items()}

    def _on_pattern(self, layer: int, pattern: Float[Tensor, "batch head query key"]) -> None:
        if layer not in self.z_directions:
            # For each key, the direction in which each head's z raises the logit of that key's token.
            self.z_directions[layer] = einsum(
                self.logit_directions,
                folding.output_weights(self.adapter, layer),
                "batch key d_model, head d_head d_model -> batch head key d_head",
            )
        n_keys = pattern.shape[-1]
        self._add_factor(layer, pattern.float() @ self.z_directions[layer][:, :, :n_keys])

    def _on_z(self, layer: int, z: Float[Tensor, "batch query head d_head"]) -> None:
        # Some models, such as Gemma 2, normalise attention's output. In the others this scale is 1.
        scaled_z = z.float() / folding.post_norm_scale(self.adapter, layer, z)[..., None, None]
        self._add_factor(layer, scaled_z.transpose(1, 2))

    def _on_final_resid(self, resid: Float[Tensor, "batch query d_model"]) -> None:
        self.final_scale = folding.norm(self.adapter, "final").scale(resid)

    def _add_factor(self, layer: int, factor: Float[Tensor, "batch head query d_head"]) -> None:
        """Take one side of the dot product. Whether the pattern's hook or z's fires first depends on the model."""
        if layer in self.first_factors:
            self.unscaled_logits[layer] = (self.first_factors.pop(layer) * factor).sum(-1)
        else:
            self.first_factors[layer] = factor
