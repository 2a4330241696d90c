"""Where things are in a TransformerBridge. Hook names and the library's quirks live here, in
`kernels` and in `shortcuts`.

Our hooks are plain torch hooks on the bridge's hook points. They never enter the library's own lists,
so removing them cannot disturb the caller's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge

from circuits.cost.windows import layer_windows
from circuits.errors import CircuitsError, require
from circuits.probe.model import loading
from circuits.probe.model.kernels import fused
from circuits.results import versions

# Per layer. Head sites are [batch, pos, head, d_head], `pattern` is [batch, head, query, key], and the
# others are [batch, pos, d_model]. With grouped queries, `k` and `v` have one entry per group.
HEAD_SITES = ("z", "q", "k", "v")
_PATHS = {
    "resid": "hook_in",
    "q": "attn.q.hook_out",
    "k": "attn.k.hook_out",
    "v": "attn.v.hook_out",
    "pattern": "attn.hook_pattern",
    "z": "attn.o.hook_in",
    "mlp": "hook_mlp_out",
    "resid_post": "hook_out",
}

# The modules in which the hooks that a fresh bridge already has are written.
_LIBRARY_HOOKS = (
    "transformers.",
    "transformer_lens.model_bridge.generalized_components",
    "transformer_lens.model_bridge.component_setup",
)

Site = tuple[str, int]
Hook = Callable[[Tensor], Tensor | None]
Record = dict[Site, Tensor]


@contextmanager
def opened(model: loading.ModelLike) -> Iterator[Wiring]:
    """Any model, in eval mode and without gradients for the length of the block."""
    bridge = loading.load(model, share_weights=True)
    modes = {module: module.training for root in (bridge, bridge.original_model) for module in root.modules()}
    try:
        for module in modes:
            module.training = False
        wiring = Wiring(bridge)
        with torch.inference_mode(False), torch.no_grad(), fused(() if wiring.watched() else modes):
            yield wiring
    finally:
        for module, training in modes.items():
            module.training = training


class Wiring:
    def __init__(self, bridge: TransformerBridge) -> None:
        self.bridge, cfg = bridge, bridge.cfg
        self.name: str = cfg.model_name
        self.config: dict[str, Any] = {}
        if hasattr(bridge.original_model, "config"):
            loading.require_decoder(self.name, bridge.original_model.config)
            self.config = bridge.original_model.config.get_text_config().to_dict()
        self.blocks: list[Any] = list(bridge.blocks)
        self.n_layers, self.n_heads = len(self.blocks), int(cfg.n_heads)
        self.n_groups = int(cfg.n_key_value_heads or cfg.n_heads)
        self.d_model, self.d_head, self.n_ctx = int(cfg.d_model), int(cfg.d_head), int(cfg.n_ctx)
        self.d_vocab = int(bridge.W_E.shape[0])
        self.device, self.dtype = bridge.W_E.device, bridge.W_E.dtype
        self.has_mlp = all("mlp" in block._modules for block in self.blocks) and not cfg.attn_only
        self.d_mlp = int(cfg.d_mlp or 4 * cfg.d_model) if self.has_mlp else 0
        self.rotary: bool = cfg.positional_embedding_type == "rotary"
        self.windows = layer_windows(self.config, self.n_layers)
        require(cfg.attention_dir == "causal", f"{self.name} is an encoder: its attention is not causal")
        for layer in range(self.n_layers):
            for site in (*HEAD_SITES, "pattern"):
                self.point(site, layer)

    def point(self, site: str, layer: int) -> nn.Module:
        block, path = self.blocks[layer], _PATHS[site]
        try:
            return attrgetter(block.hook_aliases.get(path, path))(block)
        except AttributeError as error:
            raise CircuitsError(f"layer {layer} of {self.name} has no {site!r} activation to hook") from error

    def provenance(self, **settings: Any) -> dict[str, Any]:
        origin = loading.origin(self.bridge)
        return {
            "model": self.name,
            "revision": origin.revision,
            "commit": origin.commit,
            "device": str(self.device),
            "dtype": str(self.dtype).removeprefix("torch."),
            **settings,
            "versions": versions(),
        }

    # Running

    def run(
        self,
        tokens: Int[Tensor, "batch pos"],
        hooks: Iterable[tuple[Site, Hook]] = (),
        read: Int[Tensor, "batch n"] | Hook | None = None,
        cache: Any = None,
    ) -> Float[Tensor, "batch n vocab"]:
        """One pass of the bridge. Logits are computed only at the positions `read`, or from what a function
        `read` makes of the final stream. A hook that never fires is an error."""
        silent: set[Site] = set()

        def select(stream: Tensor) -> Tensor | None:
            if isinstance(read, Tensor):
                return stream.take_along_dim(read.to(stream.device)[..., None], dim=1)
            return stream[:, :0] if read is None else read(stream)

        def fire(site: Site, hook: Hook) -> Hook:
            def shaped(raw: Tensor) -> Tensor | None:
                silent.discard(site)
                tail = (-1, self.d_head) if site[0] in HEAD_SITES else (-1,)
                changed = hook(raw if site[0] == "pattern" else raw.reshape(*tokens.shape, *tail))
                return None if changed is None else changed.reshape(raw.shape)

            silent.add(site)
            return shaped

        with ExitStack() as stack:
            for site, hook in hooks:
                stack.enter_context(hooked(self.point(*site), fire(site, hook)))
            stack.enter_context(hooked(self.bridge.unembed.hook_in, select))
            logits = self.bridge(
                tokens.to(self.device), past_key_values=cache, use_cache=cache is not None, output_attentions=False
            )
        for name, layer in silent:
            raise CircuitsError(f"the hook on {name!r} in layer {layer} of {self.name} never fired")
        return logits

    def recording(self, sites: Iterable[Site]) -> tuple[Record, list[tuple[Site, Hook]]]:
        """An empty record, and the hooks that fill it."""
        record: Record = {}

        def keep(site: Site) -> Hook:
            def hook(value: Tensor) -> None:
                require_finite(value, *site)
                record[site] = value.detach()

            return hook

        return record, [(site, keep(site)) for site in sorted(set(sites))]

    def everywhere(self, *sites: str) -> list[Site]:
        return [(site, layer) for site in sites for layer in range(self.n_layers)]

    # The parts of a block, called without their hooks

    def norm(self, which: str, layer: int = -1) -> Any:
        """The norm before a layer's attention ("pre"), on its "q" or "k", after it ("post") or before the logits
        ("final"); None where there is none."""
        block = self.blocks[layer]
        owner, name = {
            "pre": (block, "ln1"),
            "q": (block.attn, "q_norm"),
            "k": (block.attn, "k_norm"),
            "post": (block, "ln1_post"),
            "final": (self.bridge, "ln_final"),
        }[which]
        norm = owner._modules.get(name)
        return None if norm is None or isinstance(norm.original_component, nn.Identity | None) else norm

    def normalised(self, stream: Float[Tensor, "*batch d_model"], which: str, layer: int = -1) -> Tensor:
        norm = self.norm(which, layer)
        return stream if norm is None else norm.original_component.forward(stream)

    def embeddings(self, tokens: Int[Tensor, "*any"]) -> Float[Tensor, "*any d_model"]:
        """What a token puts into the residual stream, without its position. Bloom normalises it first."""
        embedded = self.bridge.embed.original_component(tokens.to(self.device))
        norm = self.bridge._modules.get("embed_ln")
        return embedded if norm is None else norm.original_component(embedded)

    def project(self, site: str, layer: int, resid: Float[Tensor, "batch pos d_model"]) -> Tensor:
        """The queries, keys or values [batch, pos, head * d_head] that a layer makes of a residual stream."""
        linear = getattr(self.blocks[layer].attn, site).original_component
        return linear.forward(self.normalised(resid, "pre", layer))

    def output(self, layer: int, z: Float[Tensor, "batch pos head d_head"]) -> Float[Tensor, "batch pos d_model"]:
        return self.blocks[layer].attn.o.original_component.forward(z.flatten(-2))

    def write(self, layer: int, z: Float[Tensor, "batch pos head d_head"]) -> Float[Tensor, "batch pos d_model"]:
        """What a layer's attention adds to the residual stream."""
        return self.normalised(self.output(layer, z), "post", layer)

    def watched(self) -> bool:
        """Whether the caller has hooks on the model, or has switched on the per-head forks that hooks use."""
        flags = ("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in")
        if any(getattr(self.bridge.cfg, flag, False) for flag in flags):
            return True
        for module in (*self.bridge.modules(), *self.bridge.original_model.modules()):
            hooks = {**module._forward_hooks, **module._forward_pre_hooks}
            hooks |= {handle.hook.id: handle.user_hook for handle in vars(module).get("fwd_hooks", ())}
            for hook in hooks.values():
                if not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_LIBRARY_HOOKS):
                    return True
        return False

    @cached_property
    def additive(self) -> bool:
        """Whether the residual stream is the sum of what `write` and the MLPs add, read as `project` reads it.

        Paths, attributions and folded weights all assume so. It is tried on a short input, not looked up by family.
        """
        sites = self.everywhere("resid", "k", "z", "resid_post", *(["mlp"] if self.has_mlp else []))
        record, hooks = self.recording(sites)
        final: list[Tensor] = []
        self.run(self.sample_tokens(), hooks, read=lambda stream: final.append(stream) or stream[:, :0])  # type: ignore[func-returns-value]
        pairs = [(final[0], self.normalised(record["resid_post", self.n_layers - 1], "final"))]
        for layer in range(self.n_layers):
            resid = record["resid", layer]
            added = self.write(layer, record["z", layer]) + record.get(("mlp", layer), 0)
            pairs.append((record["resid_post", layer], resid + added))
            pairs.append((record["k", layer].flatten(-2), self.project("k", layer, resid)))
        return all(self.agree(*pair) for pair in pairs)

    def require_additive(self, purpose: str) -> None:
        require(self.additive, f"{purpose} is not possible on {self.name}: {NOT_ADDITIVE}")

    def can_chunk(self, length: int) -> bool:
        """Native models accept a KV cache and ignore it. LongRoPE changes its frequencies past a certain length,
        which would leave the cached keys on the old ones."""
        rope = self.config.get("rope_parameters") or {}
        switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else length
        return bool(self.config) and length <= switch

    def sample_tokens(self) -> Int[Tensor, "1 pos"]:
        return torch.arange(1, min(6, self.n_ctx) + 1)[None] % self.d_vocab

    def agree(self, a: Tensor, b: Tensor) -> bool:
        """Equal up to rounding, vector by vector."""
        tolerance = max(1e-4, 8 * torch.finfo(self.dtype).eps)
        a, b = a.float(), b.float()
        return a.shape == b.shape and bool(((a - b).norm(dim=-1) <= tolerance * a.norm(dim=-1) + 1e-6).all())


NOT_ADDITIVE = (
    "its residual stream is not a plain sum of its layers' outputs (a block normalises or rescales it, or a hook "
    "edits it)"
)


@contextmanager
def hooked(module: nn.Module, hook: Hook) -> Iterator[None]:
    with module.register_forward_hook(lambda _module, _inputs, output: hook(output)):
        yield


def require_finite(value: Tensor, site: str, layer: int) -> None:
    what = "residual stream" if site.startswith("resid") else "MLP" if site == "mlp" else "attention"
    require(
        torch.isfinite(value.sum(dtype=torch.float32)),
        f"the {what} of layer {layer} is not finite: the weights are damaged, or they overflow in this dtype",
    )
