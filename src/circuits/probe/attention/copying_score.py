"""The copying score: the logits that a head adds directly to the tokens it attends to, weighted by that attention."""

from functools import cache, partial

from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from circuits.probe.model.anatomy import folding
from circuits.probe.model.bridge.adapter import Adapter, Site
from circuits.probe.model.pytorch.temporary_hooks import Hook


class Copying:
    """For one batch of sequences, chunk after chunk."""

    def __init__(self, adapter: Adapter, tokens: Int[Tensor, "batch pos"]) -> None:
        self.adapter = adapter
        directions = folding.token_directions(adapter, tokens)
        directions[:, 0] = 0  # Resting on the first token is not attending to it.
        # Each token's direction as each head's z would have to point to raise it. Made on first use, once.
        self.wanted = cache(
            lambda layer: einsum(
                directions,
                folding.output_weights(adapter, layer),
                "batch key d, head d_head d -> batch head key d_head",
            )
        )
        self.halves: dict[int, Tensor] = {}
        self.unscaled: dict[int, Tensor] = {}

    def hooks(self) -> list[tuple[Site, Hook]]:
        def pattern(layer: int, value: Tensor) -> None:
            self._meet(layer, value.float() @ self.wanted(layer)[:, :, : value.shape[-1]])

        def z(layer: int, value: Tensor) -> None:
            scaled = value.float() / folding.post_scale(self.adapter, layer, value)[..., None, None]
            self._meet(layer, scaled.transpose(1, 2))

        def final(resid: Tensor) -> None:
            self.scale = folding.norm(self.adapter, "final").scale(resid)

        layers = [layer for _, layer in self.adapter.sites("z")]
        hooks: list[tuple[Site, Hook]] = [(("resid_post", self.adapter.n_layers - 1), final)]
        hooks += [(("pattern", layer), partial(pattern, layer)) for layer in layers]
        return hooks + [(("z", layer), partial(z, layer)) for layer in layers]

    def _meet(self, layer: int, half: Float[Tensor, "batch head query d_head"]) -> None:
        """The two halves of the dot product arrive in either order, depending on the family."""
        if layer in self.halves:
            self.unscaled[layer] = (self.halves.pop(layer) * half).sum(-1)
        else:
            self.halves[layer] = half

    def logits(self) -> dict[int, Float[Tensor, "batch head query"]]:
        return {layer: value / self.scale[:, None] for layer, value in self.unscaled.items()}
