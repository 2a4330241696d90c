"""The adapter: runs of a TransformerBridge with hooks at named sites, whatever its family.

Hooks get and give tensors on one device, the embedding's, wherever their layer is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge

from circuits import torch_modes
from circuits.errors import CircuitsError, require
from circuits.probe.model.bridge import alibi, layers, persistent_hooks
from circuits.probe.model.bridge.decoder_only import require_decoder
from circuits.probe.model.bridge.origin import origin_of
from circuits.probe.model.pytorch import lora, user_hooks, weight_storage
from circuits.probe.model.pytorch.finite import FiniteCheck
from circuits.probe.model.pytorch.temporary_hooks import Hook, original_forward, output_hook, wrap_forward
from circuits.probe.nodes import (
    EMBED,
    AnyNode,
    Head,
    HeadLike,
    OtherNode,
    as_node_list,
    depth,
    names,
    parse_heads,
    parse_node,
)
from circuits.results import versions

Site = tuple[str, int]
Activations = dict[Site, Tensor]


def output_site(node: AnyNode) -> Site:
    """The embedding's is the stream before the first layer, learned positions included."""
    return ("z", node.layer) if isinstance(node, Head) else ("resid", 0) if node == EMBED else ("mlp", node.layer)


def _rope_switch(config: dict[str, Any]) -> int | None:
    """The length past which LongRoPE changes its frequencies, at every position of every row of the batch."""
    rope = config.get("rope_parameters") or {}
    for parameters in (rope, *rope.values()):  # Some models give them by type of layer.
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            return parameters["original_max_position_embeddings"]
    return None


class Adapter:
    def __init__(self, bridge: TransformerBridge) -> None:
        self.bridge, cfg = bridge, bridge.cfg
        self.name: str = cfg.model_name
        if hasattr(bridge.original_model, "config"):
            require_decoder(self.name, bridge.original_model.config)
        require(cfg.attention_dir == "causal", f"{self.name} is not causal: it attends to later tokens")
        self.config, self.structure = layers.config_of(bridge), layers.structure(bridge)
        self.layers = layers.describe(bridge, self.structure)
        self.blocks: list[Any] = list(bridge.blocks)
        self.modules = list(user_hooks.modules_of(bridge))
        self.heads = [Head(at, head) for at, layer in enumerate(self.layers) for head in range(layer.heads)]
        self.mlps = [OtherNode("mlp", at) for _, at in self.sites("mlp")]
        self.n_layers, self.n_heads = len(self.layers), max(layer.heads for layer in self.layers)
        self.d_model, self.n_ctx = int(cfg.d_model), int(cfg.n_ctx)
        self.unembedding: Any = bridge.unembed.original_component
        table = bridge.embed.original_component.weight
        self.d_vocab, self.dtype = min(len(table), getattr(self.unembedding, "out_features", len(table))), table.dtype
        self.device = weight_storage.device_of(bridge.embed.modules(), table.device)
        self.devices = {self.device, *(layer.device for layer in self.layers)}
        self.quantisation = weight_storage.quantisation(bridge.original_model)
        self.hooked_places = user_hooks.hooked_places(bridge)
        self.has_user_hooks = bool(self.hooked_places) or user_hooks.has_forks(bridge)
        self.ablations = persistent_hooks.active_on(self.modules)
        self.has_unknown_hooks = user_hooks.has_forks(bridge) or any(map(user_hooks.hooks_on, self.modules))
        self.has_unknown_hooks |= user_hooks.has_global_hooks()
        self.rope_switch = _rope_switch(self.config)
        self.cache: dict[object, Any] = {}  # What `trials` has found out in this call.
        self.check_length = 8  # The tokens that those checks run on.
        self.slow_paths: set[str] = set()  # Sentences on the faster ways that this call could not take.
        if self.config.get("alibi"):
            alibi.require_counted_once(bridge)

    @property
    def has_rotary_positions(self) -> bool:
        return self.bridge.cfg.positional_embedding_type == "rotary"

    @property
    def has_gated_heads(self) -> bool:
        """Whether a gate that depends on the input scales some head's output, as in Qwen3-Next."""
        for _, layer in self.sites("q"):
            if self.layers[layer].layouts["q"].gated or "gate" in self.blocks[layer].attn._modules:
                return True
        return False

    @property
    def n_weights(self) -> int:
        return sum(weight.numel() for weight in self.bridge.parameters())

    @property
    def offloaded_bytes(self) -> int:
        """The size of the weights that are read from the disk or the CPU whenever their layer runs."""
        return sum(weight.nbytes for weight in self.bridge.parameters() if weight.is_meta)

    def parse_heads(self, heads: HeadLike | Iterable[HeadLike]) -> tuple[Head, ...]:
        parsed = parse_heads(heads, self.n_layers, self.n_heads)
        for head in parsed:
            count = self.layers[head.layer].heads
            require(head.head < count, f"there is no head {head}: layer {head.layer} has {count or 'no attention'}")
        return parsed

    def parse_nodes(self, given: HeadLike | Iterable[HeadLike], end: OtherNode = EMBED) -> tuple[AnyNode, ...]:
        """Heads and MLPs, and the `end` that can play their part: the embedding sends, and the logits receive."""
        parsed = tuple(dict.fromkeys(map(parse_node, as_node_list(given))))
        for node in parsed:
            if isinstance(node, Head):
                self.parse_heads(node)
            elif node.kind == "mlp":
                require(("mlp", node.layer) in self.sites("mlp"), f"{self.name} has no {node}")
            else:
                require(node == end, f"{node} can only {'send' if node == EMBED else 'receive'}")
        return parsed

    def senders(self) -> list[AnyNode]:
        return sorted([EMBED, *self.heads, *self.mlps], key=depth)

    def hook_point(self, site: str, layer: int) -> nn.Module:
        require(site in self.layers[layer].layouts, f"layer {layer} of {self.name} has no {site!r} activation to hook")
        return layers.hook_point_at(self.blocks[layer], self.layers[layer].layouts[site].path)

    def sites(self, *names: str) -> list[Site]:
        """In the layers that have them."""
        return [(site, at) for site in names for at, layer in enumerate(self.layers) if site in layer.layouts]

    def provenance(self, **settings: Any) -> dict[str, Any]:
        origin, model = origin_of(self.bridge), self.bridge.original_model
        spread = getattr(model, "hf_device_map", None) if weight_storage.is_spread(model) else None
        return {
            "model": self.name,
            "revision": origin.revision,
            "commit": origin.commit,
            "adapters": list(origin.adapters or lora.active(model)),
            **({"base_commit": origin.base_commit} if origin.base_commit else {}),
            "device": str(self.device),
            "device_map": spread and {module: str(place) for module, place in spread.items()},
            "dtype": str(self.dtype).removeprefix("torch."),
            "quantisation": self.quantisation,
            "tf32": torch_modes.has_reduced_matmul(self.device),
            "compatibility_mode": bool(getattr(self.bridge, "compatibility_mode", False)),
            "hooks": self.hooked_places,
            "ablated": [
                {"nodes": list(names(ablation.nodes)), "method": ablation.method} for ablation in self.ablations
            ],
            "slow_paths": sorted(self.slow_paths),
            "shape": [self.n_layers, self.n_heads],
            "d_model": self.d_model,
            "layers_without_attention": [at for at, layer in enumerate(self.layers) if not layer.heads],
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
        check_layers: bool = True,
    ) -> Float[Tensor, "batch n vocab"]:
        """One pass of the bridge. Logits are computed only at the positions `read`, or from what a function
        `read` makes of the final stream.

        A hook that never fires is an error, and so are numbers that are not finite. If not `check_layers`, some
        activations are not computed, and only those that lead to the logits are looked at.
        """
        silent: set[Site] = set()
        totals = FiniteCheck()

        def select(stream: Tensor) -> Tensor | None:
            if check_layers:
                totals.note("the final residual stream", stream)
            if isinstance(read, Tensor):
                return stream.take_along_dim(read.to(stream.device)[..., None], dim=1)
            return stream[:, :0] if read is None else read(stream)

        def fire(site: Site, hook: Hook, raw: Tensor) -> Tensor | None:
            silent.discard(site)
            point, here = self.layers[site[1]].layouts[site[0]], raw.to(self.device)
            changed = hook(here if site[0] == "pattern" else point.view(here, *tokens.shape))
            return None if changed is None else point.restore(changed, here).to(raw.device)

        with ExitStack() as stack:
            for site, hook in hooks:
                silent.add(site)
                stack.enter_context(output_hook(self.hook_point(*site), partial(fire, site, hook)))
            for name, layer in self.sites("z", "resid_post") if check_layers else ():
                part = f"the {'attention' if name == 'z' else 'residual stream'} of layer {layer}"
                stack.enter_context(output_hook(self.hook_point(name, layer), partial(totals.note, part)))
            stack.enter_context(output_hook(self.bridge.unembed.hook_in, select))
            stack.enter_context(wrap_forward(self.unembedding, self._unembed))
            logits = self.bridge(
                tokens.to(self.device), past_key_values=cache, use_cache=cache is not None, output_attentions=False
            )
        for name, layer in silent:
            raise CircuitsError(f"the hook on {name!r} in layer {layer} of {self.name} never fired")
        totals.note_logits("a logit", logits)
        totals.require_finite("the numbers overflow in this dtype, or a hook has changed them")
        return logits.to(self.device)

    def _unembed(self, own: Callable[[Tensor], Tensor], stream: Tensor) -> Tensor:
        """Quantised layers cannot all take an empty input."""
        return (
            own(stream) if stream.numel() or not self.quantisation else stream.new_empty(len(stream), 0, self.d_vocab)
        )

    def final_stream(
        self,
        tokens: Int[Tensor, "batch pos"],
        hooks: Iterable[tuple[Site, Hook]] = (),
        check_layers: bool = True,
        cache: Any = None,
    ) -> Float[Tensor, "batch pos d_model"]:
        """What the unembedding would read."""
        kept = []

        def keep(stream: Tensor) -> Tensor:
            kept.append(stream.to(self.device))
            return stream[:, :0]

        self.run(tokens, hooks, keep, cache, check_layers)
        return kept[0]

    def recording(self, sites: Iterable[Site]) -> tuple[Activations, list[tuple[Site, Hook]]]:
        """An empty record, and the hooks that fill it. They copy, since some models go on to write in place."""
        record: Activations = {}

        def keep(site: Site, value: Tensor) -> None:
            record[site] = value.detach().clone(memory_format=torch.contiguous_format)

        return record, [(site, partial(keep, site)) for site in sorted(set(sites))]

    def extra_attention_passes(
        self, layer: int, stages: Sequence[Callable[[], AbstractContextManager[Any]]]
    ) -> AbstractContextManager[None]:
        """The layer's attention runs inside each of `stages`, for its hooks alone, and then for real."""

        def again(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            for stage in stages:
                with stage():
                    own(*args, **kwargs)
            return own(*args, **kwargs)

        return wrap_forward(self.blocks[layer].attn, again)

    def skipping_block(self, layer: int, returns: int) -> AbstractContextManager[None]:
        """The block passes its input on: bare, or first in a tuple of length `returns`."""

        def skip(_own: Any, hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
            return (hidden_states, *[None] * (returns - 1)) if returns else hidden_states

        return wrap_forward(self.blocks[layer], skip)

    # The parts of a block, called without their hooks

    def norm(self, which: str, layer: int = -1) -> nn.Module | None:
        """The norm before a layer's attention ("pre"), after it ("post") or before the logits ("final")."""
        block = self.blocks[layer]
        owner, name = {"pre": (block, "ln1"), "post": (block, "ln1_post"), "final": (self.bridge, "ln_final")}[which]
        norm = owner._modules.get(name)
        if norm is None or isinstance(norm.original_component, nn.Identity | None):
            return None
        return norm.original_component

    def call_module(self, module: nn.Module | None, value: Tensor) -> Tensor:
        if module is None:
            return value
        return original_forward(module)(value.to(weight_storage.device_of(module.modules(), value.device))).to(
            self.device
        )

    def embeddings(self, tokens: Int[Tensor, "*any"]) -> Float[Tensor, "*any d_model"]:
        """What a token puts into the residual stream, without its position. Bloom normalises it first."""
        norm = self.bridge._modules.get("embed_ln")
        return self.call_module(
            norm and norm.original_component, self.call_module(self.bridge.embed.original_component, tokens)
        )

    def apply_W_O(self, layer: int, z: Float[Tensor, "batch pos head width"]) -> Float[Tensor, "batch pos d_model"]:
        return self.call_module(self.blocks[layer].attn.o.original_component, z.flatten(-2))

    def attn_out(self, layer: int, z: Float[Tensor, "batch pos head width"]) -> Float[Tensor, "batch pos d_model"]:
        """What a layer's attention gives to the residual stream, before any multiplier."""
        return self.call_module(self.norm("post", layer), self.apply_W_O(layer, z))
