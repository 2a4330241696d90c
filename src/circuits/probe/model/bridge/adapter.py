"""One interface to a model of any family: its sizes, its heads and MLPs, and forward passes with hooks.

`Adapter` wraps TransformerLens's `TransformerBridge` (and has nothing to do with LoRA adapters). Analyses name an
activation by its *site*: a pair of a name and a layer, such as `("z", 5)` for `blocks.5.attn.hook_z`. A site's name
and shape are the same in every family, whichever hook point holds it there.

    name                in TransformerLens               shape
    resid               hook_resid_pre                   [batch, pos, d_model]
    ln1_out             attn.hook_in                     [batch, pos, d_model]
    q, k, v             attn.hook_q, hook_k, hook_v      [batch, pos, head, d_head]
    q_normed, k_normed  attn.q_norm's, k_norm's output   [batch, pos, head, d_head]
    pattern             attn.hook_pattern                [batch, head, query, key]
    z                   attn.hook_z                      [batch, pos, head, d_head]
    attn_out            hook_attn_out                    [batch, pos, d_model]
    mlp_in              hook_resid_mid                   [batch, pos, d_model]
    mlp                 hook_mlp_out                     [batch, pos, d_model]
    resid_post          hook_resid_post                  [batch, pos, d_model]

With grouped-query attention, keys and values have one `head` for each group. `q_normed` and `k_normed` exist only
where one norm spans all heads, as in OLMo 2.

A hook is a function that gets the activation, and returns a replacement or None. It always gets the activation on the
embedding's device, wherever its layer is.

A *node* is a head (`L5H1`), an MLP (`MLP4`), the embedding or the logits.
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
from circuits.probe.model.pytorch.user_forwards import has_user_forward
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

Site = tuple[str, int]  # (name, layer)
Activations = dict[Site, Tensor]
# The sites at which a forward pass looks for NaN and infinity, with what an error calls them.
_CHECKED_SITES = {"z": "attention", "resid_post": "residual stream"}


def output_site(node: AnyNode) -> Site:
    """Return the site that holds the output of a head, an MLP or the embedding.

    The embedding's is the residual stream before the first layer, so it includes any learned position embedding.
    """
    if isinstance(node, Head):
        return ("z", node.layer)
    if node == EMBED:
        return ("resid", 0)
    return ("mlp", node.layer)


def _longrope_switch_length(config: dict[str, Any]) -> int | None:
    """Return the length past which LongRoPE changes its frequencies, or None for a model without LongRoPE.

    Once a batch is longer than this, the frequencies change at all of its positions, the early ones included.
    """
    rope = config.get("rope_parameters") or {}
    for parameters in (rope, *rope.values()):  # Some models give the parameters for each type of layer.
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            return parameters["original_max_position_embeddings"]
    return None


def _copy_with(original: Any, **attributes: Any) -> Any:
    """Return a shallow copy of an object with some attributes changed, without calling any of its methods."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **attributes)
    return copy


class Adapter:
    """A causal language model, as one call of an analysis sees it. Each call makes a new one.

    Attributes:
        config: The transformers config as a dict. It is empty for a hand-built model, or one trained here.
        structure: A hash that changes when the user swaps a module, moves the model or edits its config.
        layers: For each layer, its number of heads and its `layouts`: a dict from the name of each site that the layer
            has to the hook point that holds it, and how the tensor there is arranged.
        blocks: TransformerLens's block for each layer.
        modules: Every module of the bridge and of the transformers model inside it.
        n_heads: The largest number of heads in a layer. Layers can differ, and some may have none.
        d_vocab: The number of tokens that both the embedding and the unembedding have.
        device: The embedding's device, on which hooks work and results are returned.
        quantisation: The name of the quantisation method, or None.
        hooked_places: The names of the modules that carry the user's hooks, or those of `ablated` or `steered`.
        ablations: The `circuits.ablated` blocks that are open on this model.
        added_vectors: The `circuits.steered` blocks that are. They edit by position, as a user's own hook may.
        has_user_hooks: Whether the user has hooked the model in any way, `circuits.ablated` included.
        has_unknown_hooks: Whether there are hooks that could do anything: any but those of `circuits.ablated`.
            Both this and `has_user_hooks` count a flag such as `use_attn_result` as a hook.
        has_user_forwards: Whether the `forward` of some module is the user's code.
        longrope_switch_length: The length past which LongRoPE changes its frequencies. It is None in other models.
        cache: What has been measured of the model in this call, such as the results of capability checks: short runs
            that test whether the model has a property on which an analysis relies.
        check_length: The number of tokens that capability checks run on.
        slow_paths: A sentence for each optimisation that this call could not use, and why.
    """

    def __init__(self, bridge: TransformerBridge) -> None:
        self.bridge = bridge
        self.name: str = bridge.cfg.model_name
        if hasattr(bridge.original_model, "config"):
            require_decoder(self.name, bridge.original_model.config)
        require(bridge.cfg.attention_dir == "causal", f"{self.name} is not causal: it attends to later tokens")

        self.config = layers.config_of(bridge)
        self.structure = layers.structure_hash(bridge)
        self.layers = layers.describe_layers(bridge, self.structure)
        self.blocks: list[Any] = list(bridge.blocks)
        self.modules = list(user_hooks.modules_of(bridge))
        self.unembedding: Any = bridge.unembed.original_component
        self.heads = [Head(layer, head) for layer, info in enumerate(self.layers) for head in range(info.n_heads)]
        self.mlps = [OtherNode("mlp", layer) for _, layer in self.sites("mlp")]

        W_E = bridge.embed.original_component.weight
        self.n_layers = len(self.layers)
        self.n_heads = max(info.n_heads for info in self.layers)
        self.d_model = int(bridge.cfg.d_model)
        self.n_ctx = int(bridge.cfg.n_ctx)
        self.d_vocab = min(len(W_E), getattr(self.unembedding, "out_features", len(W_E)))
        self.longrope_switch_length = _longrope_switch_length(self.config)

        self.dtype = W_E.dtype
        self.device = weight_storage.device_of(bridge.embed.modules(), otherwise=W_E.device)
        self.devices = {self.device, *(info.device for info in self.layers)}
        self.quantisation = weight_storage.quantisation(bridge.original_model)

        uses_optional_hook_points = user_hooks.uses_optional_hook_points(bridge)
        self.hooked_places = user_hooks.hooked_module_names(bridge)
        lasting_edits = persistent_hooks.active_on(self.modules)
        self.ablations = [edit for edit in lasting_edits if isinstance(edit, persistent_hooks.Ablation)]
        self.added_vectors = [edit for edit in lasting_edits if isinstance(edit, persistent_hooks.AddedVector)]
        self.has_user_hooks = uses_optional_hook_points or bool(self.hooked_places)
        self.has_unknown_hooks = (
            uses_optional_hook_points
            or bool(self.added_vectors)
            or any(user_hooks.hooks_on(module) for module in self.modules)
            or user_hooks.has_global_hooks()
        )
        self.has_user_forwards = any(has_user_forward(module) for module in self.modules)

        self.cache: dict[object, Any] = {}
        self.check_length = 8
        self.slow_paths: set[str] = set()
        if self.config.get("alibi"):
            alibi.require_counted_once(bridge)

    # What the model has

    @property
    def has_rotary_positions(self) -> bool:
        return self.bridge.cfg.positional_embedding_type == "rotary"

    @property
    def has_gated_heads(self) -> bool:
        """Whether a gate that depends on the input scales some head's output, as in Qwen3-Next."""
        for _, layer in self.sites("q"):
            gate_is_in_q_projection = self.layers[layer].layouts["q"].gated
            if gate_is_in_q_projection or "gate" in self.blocks[layer].attn._modules:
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
        """Parse heads as the user writes them ("L5H1", "5.1", `(5, 1)`), and refuse any that the model lacks."""
        parsed = parse_heads(heads, self.n_layers, self.n_heads)
        for head in parsed:
            n_heads = self.layers[head.layer].n_heads
            require(n_heads > 0, f"there is no head {head}: layer {head.layer} has no attention")
            require(head.head < n_heads, f"there is no head {head}: layer {head.layer} has {n_heads}")
        return parsed

    def parse_nodes(self, given: HeadLike | Iterable[HeadLike], end: OtherNode = EMBED) -> tuple[AnyNode, ...]:
        """Parse nodes as the user writes them, drop repeats, and refuse any that the model lacks.

        `end` is the one node allowed besides heads and MLPs: `EMBED` for a list of nodes that write to the residual
        stream (senders), and `LOGITS` for a list of nodes that read from it (receivers).
        """
        parsed = tuple(dict.fromkeys(map(parse_node, as_node_list(given))))
        for node in parsed:
            if isinstance(node, Head):
                self.parse_heads(node)
            elif node.kind == "mlp":
                require(("mlp", node.layer) in self.sites("mlp"), f"{self.name} has no {node}")
            else:
                role = "send" if node == EMBED else "receive"
                require(node == end, f"{node} can only {role}")
        return parsed

    def senders(self) -> list[AnyNode]:
        """Return the nodes that write to the residual stream, in the order in which the model computes them."""
        return sorted([EMBED, *self.heads, *self.mlps], key=depth)

    def sites(self, *names: str) -> list[Site]:
        """Return the sites of these names in every layer that has them, ordered by name as given and then by layer."""
        return [(name, layer) for name in names for layer, info in enumerate(self.layers) if name in info.layouts]

    def hook_point(self, site: str, layer: int) -> nn.Module:
        """Return TransformerLens's hook point for a site. Its tensor need not have the site's standard shape."""
        layouts = self.layers[layer].layouts
        require(site in layouts, f"layer {layer} of {self.name} has no {site!r} activation to hook")
        return layers.hook_point_at(self.blocks[layer], layouts[site].path)

    def provenance(self, **settings: Any) -> dict[str, Any]:
        """Return what a result records of the model and the libraries, together with the analysis's `settings`."""
        origin = origin_of(self.bridge)
        base_commit = {"base_commit": origin.base_commit} if origin.base_commit else {}
        ablations = [{"nodes": list(names(ablation.nodes)), "method": ablation.method} for ablation in self.ablations]
        return {
            "model": self.name,
            "revision": origin.revision,
            "commit": origin.commit,
            "adapters": list(origin.adapters or lora.active_names(self.bridge.original_model)),
            **base_commit,
            "device": str(self.device),
            "device_map": self._device_map(),
            "dtype": str(self.dtype).removeprefix("torch."),
            "quantisation": self.quantisation,
            "tf32": torch_modes.has_reduced_matmul(self.device),
            "compatibility_mode": bool(getattr(self.bridge, "compatibility_mode", False)),
            "hooks": self.hooked_places,
            "ablated": ablations,
            "steered": [added_vector.settings for added_vector in self.added_vectors],
            "slow_paths": sorted(self.slow_paths),
            "shape": [self.n_layers, self.n_heads],
            "d_model": self.d_model,
            "layers_without_attention": [layer for layer, info in enumerate(self.layers) if not info.n_heads],
            **settings,
            "versions": versions(),
        }

    def _device_map(self) -> dict[str, str] | None:
        """Return where accelerate has put each module, or None for a model that is all on one device."""
        model = self.bridge.original_model
        device_map = getattr(model, "hf_device_map", None)
        if device_map is None or not weight_storage.is_spread(model):
            return None
        return {module: str(device) for module, device in device_map.items()}

    # Forward passes

    def run(
        self,
        tokens: Int[Tensor, "batch pos"],
        hooks: Iterable[tuple[Site, Hook]] = (),
        read: Int[Tensor, "batch n_read"] | Hook | None = None,
        cache: Any = None,
        check_layers: bool = True,
    ) -> Float[Tensor, "batch n_read vocab"]:
        """Run one forward pass with hooks, and return only the logits that `read` asks for.

        A hook that never fires is an error, and so is NaN or infinity.

        Args:
            tokens: The input.
            hooks: Pairs of a site and its hook. Hooks at one site run in this order.
            read: For each sequence, the `n_read` positions at which to compute logits; or a function that turns the
                final residual stream (after the final norm) into the `n_read` vectors to unembed; or None for no logits
                (`n_read` is 0), which saves the unembedding.
            cache: A key-value cache of transformers, to continue from and add to.
            check_layers: Whether to look for NaN and infinity in every layer, and not only in the logits. Pass False
                if the pass leaves some activations uncomputed. Logits that have a gradient are then not checked
                either, so that the host need not wait for a GPU: the caller checks the gradients.
        """
        unfired_sites: set[Site] = set()
        finite_check = FiniteCheck()

        def call_hook(site: Site, hook: Hook, raw: Tensor) -> Tensor | None:
            unfired_sites.discard(site)
            return self._call_in_standard_shape(site, hook, raw, tokens.shape)

        def select_unembedding_input(resid: Float[Tensor, "batch pos d_model"]) -> Tensor | None:
            if check_layers:
                finite_check.add("the final residual stream", resid)
            if read is None:
                return resid[:, :0]
            if isinstance(read, Tensor):
                return resid.take_along_dim(read.to(resid.device)[..., None], dim=1)
            return read(resid)

        with ExitStack() as stack:
            for site, hook in hooks:
                unfired_sites.add(site)
                stack.enter_context(output_hook(self.hook_point(*site), partial(call_hook, site, hook)))
            if check_layers:
                for name, layer in self.sites(*_CHECKED_SITES):
                    place = f"the {_CHECKED_SITES[name]} of layer {layer}"
                    stack.enter_context(output_hook(self.hook_point(name, layer), partial(finite_check.add, place)))
            stack.enter_context(output_hook(self.bridge.unembed.hook_in, select_unembedding_input))
            stack.enter_context(wrap_forward(self.unembedding, self._unembed))
            logits = self.bridge(
                tokens.to(self.device), past_key_values=cache, use_cache=cache is not None, output_attentions=False
            )
        if unfired_sites:
            name, layer = min(unfired_sites)
            raise CircuitsError(f"the hook on {name!r} in layer {layer} of {self.name} never fired")
        if check_layers or not logits.requires_grad:
            finite_check.add_logits("a logit", logits)
            finite_check.require_finite("the numbers overflow in this dtype, or a hook has changed them")
        return logits.to(self.device)

    def _call_in_standard_shape(self, site: Site, hook: Hook, raw: Tensor, tokens_shape: torch.Size) -> Tensor | None:
        """Give a hook point's tensor to `hook` in the site's shape and on `self.device`, and convert its reply back."""
        name, layer = site
        layout = self.layers[layer].layouts[name]
        on_device = raw.to(self.device)
        activation = on_device if name == "pattern" else layout.view(on_device, *tokens_shape)
        replacement = hook(activation)
        if replacement is None:
            return None
        return layout.restore(replacement, on_device).to(raw.device)

    def _unembed(
        self, forward: Callable[[Tensor], Tensor], resid: Float[Tensor, "batch n_read d_model"]
    ) -> Float[Tensor, "batch n_read vocab"]:
        """Call the unembedding's `forward`, unless it is quantised and the input is empty: some kernels refuse that."""
        if self.quantisation and not resid.numel():
            return resid.new_empty(len(resid), 0, self.d_vocab)
        return forward(resid)

    def final_stream(
        self,
        tokens: Int[Tensor, "batch pos"],
        hooks: Iterable[tuple[Site, Hook]] = (),
        check_layers: bool = True,
        cache: Any = None,
    ) -> Float[Tensor, "batch pos d_model"]:
        """Run the model as `run` does, but return the unembedding's input: the residual stream after the final norm."""
        captured = []

        def capture(resid: Tensor) -> Tensor:
            captured.append(resid.to(self.device))
            return resid[:, :0]  # No position is left to unembed.

        self.run(tokens, hooks, read=capture, cache=cache, check_layers=check_layers)
        return captured[0]

    def recording(self, sites: Iterable[Site]) -> tuple[Activations, list[tuple[Site, Hook]]]:
        """Return an empty dict of activations, and hooks for `run` that fill it at these sites."""
        activations: Activations = {}

        def record(site: Site, activation: Tensor) -> None:
            # A copy, since some models go on to write to the tensor in place.
            activations[site] = activation.detach().clone(memory_format=torch.contiguous_format)

        return activations, [(site, partial(record, site)) for site in sorted(set(sites))]

    def extra_attention_passes(
        self, layer: int, stages: Sequence[Callable[[], AbstractContextManager[Any]]]
    ) -> AbstractContextManager[None]:
        """Return a context in which a layer's attention runs once more for each of `stages`, before its real run.

        A stage is a function that returns a context manager, inside which its extra run happens. An extra run gets the
        real run's input and fires the attention's hooks, and its output is dropped.
        """

        def run_repeatedly(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            for stage in stages:
                with stage():
                    forward(*args, **kwargs)
            return forward(*args, **kwargs)

        return wrap_forward(self.blocks[layer].attn, run_repeatedly)

    def ungrouped_attention(self, layer: int) -> AbstractContextManager[None]:
        """Return a context in which a layer with grouped queries takes a key and a value for each of its heads.

        Hooks on "k" and "v" must then supply those. A shallow copy of the attention runs, so the model is not changed.
        The two settings are those that most families read: the caller must check the result.
        """
        attention = self.blocks[layer].attn
        inner = _copy_with(attention.original_component, num_key_value_groups=1)
        ungrouped = _copy_with(
            attention,
            config=_copy_with(attention.config, n_key_value_heads=self.layers[layer].n_heads),
            _modules=attention._modules | {"_original_component": inner},
        )

        def run_ungrouped(_forward: Any, *args: Any, **kwargs: Any) -> Any:
            return type(attention).forward(ungrouped, *args, **kwargs)

        return wrap_forward(attention, run_ungrouped)

    def skipping_block(self, layer: int, returns: int) -> AbstractContextManager[None]:
        """Return a context in which a block computes nothing, and passes its input on.

        `returns` is the length of the tuple that the real block returns, or 0 if it returns a bare tensor.
        """

        def skip(_forward: Any, hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
            if returns == 0:
                return hidden_states
            return (hidden_states,) + (None,) * (returns - 1)

        return wrap_forward(self.blocks[layer], skip)

    # Single modules, called outside a forward pass and without their hooks

    def norm(self, which: str, layer: int = -1) -> nn.Module | None:
        """Return the norm before a layer's attention ("pre"), after it ("post") or before the logits ("final").

        It is None if the model has no norm there. "post" acts on the attention's output before that is added to the
        residual stream, as in Gemma 2: it is not the MLP's input norm. "final" ignores `layer`.
        """
        if which == "final":
            component = self.bridge._modules.get("ln_final")
        else:
            component = self.blocks[layer]._modules.get({"pre": "ln1", "post": "ln1_post"}[which])
        if component is None or isinstance(component.original_component, nn.Identity):
            return None
        return component.original_component

    def call_module(self, module: nn.Module | None, value: Tensor) -> Tensor:
        """Apply a module without its hooks, and return its output on `self.device`. None stands for the identity."""
        if module is None:
            return value
        module_device = weight_storage.device_of(module.modules(), otherwise=value.device)
        return original_forward(module)(value.to(module_device)).to(self.device)

    def embeddings(self, tokens: Int[Tensor, "*any"]) -> Float[Tensor, "*any d_model"]:
        """Return what each token puts into the residual stream, without any position embedding."""
        embedded = self.call_module(self.bridge.embed.original_component, tokens)
        norm = self.bridge._modules.get("embed_ln")  # Bloom normalises its embeddings.
        return embedded if norm is None else self.call_module(norm.original_component, embedded)

    def apply_W_O(self, layer: int, z: Float[Tensor, "batch pos head d_head"]) -> Float[Tensor, "batch pos d_model"]:
        """Apply the attention's output projection, with its bias, to the outputs of all of a layer's heads."""
        return self.call_module(self.blocks[layer].attn.o.original_component, z.flatten(-2))

    def attn_out(self, layer: int, z: Float[Tensor, "batch pos head d_head"]) -> Float[Tensor, "batch pos d_model"]:
        """Return what a layer's attention adds to the residual stream: `z` through W_O, and any norm after it.

        Some families multiply this by a constant before they add it, which is not done here.
        """
        return self.call_module(self.norm("post", layer), self.apply_W_O(layer, z))
