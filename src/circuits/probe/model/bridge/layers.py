"""Find out what each layer of a model has: its attention heads, and the activations that can be hooked.

A *site* is an activation in a layer that can be read or patched. Its name here is the same in every model family,
though the hook point of TransformerLens's `TransformerBridge` that holds it, and the tensor's axes there, vary.

    site        in TransformerLens  what it is                                       shape
    resid       hook_resid_pre      the residual stream entering the block           [batch, pos, d_model]
    ln1_out     attn.hook_in        the attention's input, after its norm            [batch, pos, d_model]
    q           attn.hook_q         the queries                                      [batch, pos, head, d_head]
    k, v        attn.hook_k, _v     the keys and values                              [batch, pos, kv_head, d_head]
    q_normed    attn.q_norm's out   q after a norm that spans all heads (OLMo 2)     as q
    k_normed    attn.k_norm's out   k after such a norm                              as k
    pattern     attn.hook_pattern   the attention pattern                            [batch, head, query, key]
    z           attn.hook_z         each head's output, before W_O                   [batch, pos, head, d_head]
    attn_out    hook_attn_out       the attention's output, after any norm on it     [batch, pos, d_model]
    mlp_in      hook_resid_mid      what the MLP's norm reads (or the MLP, if none)  [batch, pos, d_model]
    mlp         hook_mlp_out        the MLP's output                                 [batch, pos, d_model]
    resid_post  hook_resid_post     the residual stream leaving the block            [batch, pos, d_model]

With grouped-query attention there are fewer key-value heads (`kv_head`) than heads. A layer need not have every site.

No family is known by name. `describe_layers` works it all out from the model:

1. Run the model on a few tokens, and record which hook points fire in each block, and their tensors.
2. Refuse the model if its attention is hidden from TransformerLens, or is not causal.
3. Give each site the first of its candidate hook points that fired, and work out its heads from the tensor's size.
"""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from circuits.cost.attention_windows import AttentionWindow, layer_windows, listed_layer_types, text_config_values
from circuits.errors import CircuitsError, require
from circuits.probe.model.bridge.block_observer import BATCH_SIZE, BlockObserver
from circuits.probe.model.pytorch import lora, user_hooks, weight_storage
from circuits.probe.model.pytorch.temporary_hooks import uncalled_modules

HEAD_SITES = ("z", "q", "k", "v")
# Under a norm that spans all heads, one head's query or key can be changed on its own only after the norm.
AFTER_SHARED_NORM = {"q": "q_normed", "k": "k_normed"}
PER_HEAD_SITES = (*HEAD_SITES, *AFTER_SHARED_NORM.values())
# The sites in the order in which a block computes them. Each has the hook points that may hold it, the best first.
_CANDIDATE_PATHS = {
    "resid": ("hook_in",),
    "ln1_out": ("attn.hook_in",),
    "q": ("attn.q.hook_out", "attn.hook_q"),
    "k": ("attn.k.hook_out", "attn.hook_k"),
    "v": ("attn.v.hook_out", "attn.hook_v", "attn.v_norm.hook_in"),
    "q_normed": ("attn.q_norm.hook_out",),
    "k_normed": ("attn.k_norm.hook_out",),
    "pattern": ("attn.hook_pattern",),
    "z": ("attn.o.hook_in",),
    "attn_out": ("ln1_post.hook_out", "attn.o.hook_out", "attn.hook_out"),
    "mlp_in": ("ln2.hook_in", "mlp.hook_in"),
    "mlp": ("hook_mlp_out", "mlp.hook_out"),
    "resid_post": ("hook_out",),
}
SITE_ORDER = tuple(_CANDIDATE_PATHS)
# Where one projection makes both keys and values, a hook on it would change both. The keys are then hooked at the
# input of their norm, the first place where they are separate from the values.
_KEY_NORM_INPUT = "attn.k_norm.hook_in"
_RUN_LENGTH = 7  # Tokens in the run that `describe_layers` watches. A few are enough to show shapes and masks.

# For each bridge, its `structure_hash` and the layers that were found when it had that hash.
_described: WeakKeyDictionary[object, tuple[int, tuple["LayerInfo", ...]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class SiteLayout:
    """Which hook point holds a site, and how the raw tensor there is arranged.

    Attributes:
        path: The hook point's path inside its block, such as "attn.q.hook_out".
        width: `d_head` for a site with heads, 0 for the pattern, and `d_model` for the others.
        n_heads: The number of heads, or of key-value heads. It is 0 for the pattern and for sites without heads.
        heads_first: Whether the raw tensor is [batch, head, pos, d_head].
        gated: Whether each head's query is followed by `width` more numbers, for a gate on the head's output.
    """

    path: str
    width: int
    n_heads: int = 0
    heads_first: bool = False
    gated: bool = False

    @property
    def raw_width(self) -> int:
        """The number of values at one position of the raw tensor."""
        return max(1, self.n_heads) * self.width * (2 if self.gated else 1)

    def view(self, raw: Float[Tensor, "..."], batch: int, length: int) -> Float[Tensor, "batch pos *head width"]:
        """Return the hook point's raw tensor in the site's standard shape. The pattern needs no such view."""
        if not self.n_heads:
            return raw.reshape(batch, length, -1)
        if self.heads_first:
            return raw.transpose(1, 2)
        return raw.reshape(batch, length, self.n_heads, -1)[..., : self.width]

    def restore(self, changed: Float[Tensor, "..."], raw: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        """Undo `view`: return `changed` arranged like `raw`, with the gates of `raw` if it has any.

        `changed` may have more heads than `raw`, for an attention that runs ungrouped.
        """
        if self.gated:
            gates = raw.reshape(*changed.shape[:-1], -1)[..., self.width :]
            changed = torch.cat([changed, gates], dim=-1)
        return changed.transpose(1, 2) if self.heads_first else changed.reshape(*raw.shape[:-1], -1)


@dataclass(frozen=True)
class LayerInfo:
    """What one layer of a model has.

    Attributes:
        layouts: The layout of each site that the layer has, by the site's name.
        n_heads: The number of attention heads, which is 0 in a layer without attention.
        window: Which keys a query can see: all earlier ones, a sliding window, or a chunk.
        device: Where the layer computes.
        mixes_positions: Whether something other than attention, such as a convolution, reads other positions.
        widest_linear_output: The largest number of output features among the layer's linear maps.
        scratch_bytes: In a model with layers that mix positions, the size of the largest working tensor that one chunk
            of one example needs: such layers work through a sequence in chunks. All of the model's layers report this
            one number. It is 0 if no layer has `mixes_positions`.
    """

    layouts: dict[str, SiteLayout]
    n_heads: int
    window: AttentionWindow
    device: torch.device
    mixes_positions: bool
    widest_linear_output: int
    scratch_bytes: int = 0

    def per_head_site(self, site: str) -> str:
        """Return the site at which a head's "q", "k", "v" or "z" can be changed without reaching the other heads."""
        normed_site = AFTER_SHARED_NORM.get(site, site)
        return normed_site if normed_site in self.layouts else site

    @property
    def has_qkv_projections(self) -> bool:
        """Whether the queries, keys and values each come straight out of a linear layer of their own, unlike in MLA."""
        return all(site in self.layouts and self.layouts[site].path == f"attn.{site}.hook_out" for site in "qkv")


def hook_point_at(block: Any, path: str) -> nn.Module:
    """Return the hook point at a dotted path inside a block, following TransformerLens's aliases."""
    return attrgetter(block.hook_aliases.get(path, path))(block)


def config_of(bridge: Any) -> dict[str, Any]:
    """Return the transformers config of the bridge's text model. It is empty if the model is not of transformers."""
    return text_config_values(bridge.original_model.config) if hasattr(bridge.original_model, "config") else {}


def structure_hash(bridge: Any) -> int:
    """Return a hash that changes when the user swaps a module or a `forward`, moves the model, or edits its config."""
    modules = tuple(
        (id(module), id(type(module).forward), id(vars(module).get("forward")))
        for module in user_hooks.modules_of(bridge)
    )
    weights = tuple((weight.dtype, weight.device) for weight in bridge.parameters())
    lora_adapters = lora.active_names(bridge.original_model)
    config = repr(config_of(bridge))
    return hash((modules, weights, lora_adapters, config, user_hooks.uses_optional_hook_points(bridge)))


def describe_layers(bridge: Any, structure: int | None = None) -> tuple[LayerInfo, ...]:
    """Return what each layer of the model has, or refuse a model whose attention cannot be studied.

    The answer is cached until the bridge's `structure_hash` changes. Pass that as `structure` if it is at hand.
    """
    if structure is None:
        structure = structure_hash(bridge)
    cached_structure, layers = _described.get(bridge, (None, ()))
    if cached_structure != structure:
        with user_hooks.suspended(bridge):
            layers = _describe_by_running(bridge)
        _described[bridge] = (structure, layers)
    return layers


def _describe_by_running(bridge: Any) -> tuple[LayerInfo, ...]:
    name = bridge.cfg.model_name
    config = config_of(bridge)
    blocks = list(bridge._modules.get("blocks", ()))
    require(blocks and "unembed" in bridge._modules, f"{name} is no single stack of blocks under one output head")
    windows = layer_windows(config, len(blocks))  # None for a layer that the config lists as without attention.

    device = weight_storage.device_of(bridge.embed.modules(), otherwise=torch.device("cpu"))
    length = min(_RUN_LENGTH, bridge.cfg.n_ctx)
    tokens = (torch.arange(1, length + 1, device=device) % bridge.cfg.d_vocab).repeat(BATCH_SIZE, 1)
    observers = _observe_blocks(bridge, blocks, tokens)
    mixes_positions = [observer.mixes_positions() for observer in observers]
    scratch = _scratch_bytes(bridge, tokens) if any(mixes_positions) else 0

    gated_queries = getattr(bridge.cfg, "gated_q_proj", False)
    layers = []
    for layer, (block, observer, window) in enumerate(zip(blocks, observers, windows, strict=True)):
        require(observer.ran_once(), f"layer {layer} of {name} runs more than once in a pass")
        listed_as_attention = bool(listed_layer_types(config)) and window is not None
        n_heads = _count_causal_heads(observer, listed_as_attention, layer, name)
        layers.append(
            LayerInfo(
                layouts=_site_layouts(block, observer, n_heads, gated_queries),
                n_heads=n_heads,
                window=AttentionWindow() if window is None else window,
                device=weight_storage.device_of(block.modules(), otherwise=device),
                mixes_positions=mixes_positions[layer],
                widest_linear_output=_widest_linear_output(block),
                scratch_bytes=scratch,
            )
        )
    require(any(layer.n_heads for layer in layers), f"{name} has no attention heads that TransformerLens exposes")
    return tuple(layers)


def _observe_blocks(bridge: Any, blocks: list[Any], tokens: Int[Tensor, "batch pos"]) -> list[BlockObserver]:
    """Run the model once, and return the record of each block. Refuse a bridge that skips a LoRA on its attention."""
    observers = [BlockObserver(_candidate_hook_points(block), tokens.shape[1], bridge.cfg.d_model) for block in blocks]
    attentions = [block._modules["attn"] for block in blocks if block._modules.get("attn") is not None]
    with ExitStack() as stack:
        for observer in observers:
            stack.enter_context(observer.observing())
        skipped_lora_layers = stack.enter_context(uncalled_modules(lora.unmerged_layers(attentions)))
        bridge(tokens, use_cache=False, output_attentions=False)
    require(
        not skipped_lora_layers,
        f"this bridge of {bridge.cfg.model_name} leaves out an adapter on its attention: "
        "pass the transformers model itself",
    )
    return observers


def _candidate_hook_points(block: Any) -> dict[str, nn.Module]:
    """Return the hook points of this block that may hold a site, by their paths."""
    hook_points = {}
    for path in chain(*_CANDIDATE_PATHS.values(), [_KEY_NORM_INPUT]):
        with suppress(AttributeError):
            hook_points[path] = hook_point_at(block, path)
    return {path: hook_point for path, hook_point in hook_points.items() if isinstance(hook_point, nn.Module)}


def _count_causal_heads(observer: BlockObserver, listed_as_attention: bool, layer: int, model_name: str) -> int:
    """Return the number of a layer's heads, 0 if it has no attention. Refuse attention that is hidden or not causal."""
    pattern = observer.activations.get("attn.hook_pattern")
    if pattern is None and "attn.hook_in" not in observer.activations and not listed_as_attention:
        return 0
    where = f"layer {layer} of {model_name}"
    if pattern is None or "attn.o.hook_in" not in observer.activations:
        raise CircuitsError(f"TransformerLens does not expose the attention heads of {where}")
    is_square = pattern.shape[-2:] == (observer.length, observer.length)
    require(is_square, f"the keys of {where} are not the tokens' positions")
    require(not (pattern.triu(1) > 0).any(), f"{model_name} is not causal: {where} attends to later tokens")
    return pattern.shape[1]


def _site_layouts(block: Any, observer: BlockObserver, n_heads: int, gated_queries: bool) -> dict[str, SiteLayout]:
    """Return the layout of each site that the block has."""
    paths = _paths_that_fired(observer)
    layouts = {}
    for site, path in paths.items():
        has_heads = site in PER_HEAD_SITES or site == "pattern"
        if not has_heads and observer.numbers_per_token(path) == observer.d_model:
            layouts[site] = SiteLayout(path, width=observer.d_model)
    has_mlp = getattr(block._modules.get("mlp"), "original_component", None) is not None
    if has_mlp and "mlp" not in layouts:
        # The MLP's hook point did not fire. The site is listed anyway, so that a hook on it raises "never fired".
        layouts["mlp"] = SiteLayout("mlp.hook_out", width=observer.d_model)
    if n_heads:
        layouts["pattern"] = SiteLayout(paths["pattern"], width=0)
        layouts |= _head_site_layouts(observer, paths, n_heads, gated_queries)
    return layouts


def _paths_that_fired(observer: BlockObserver) -> dict[str, str]:
    """Return the path of each site's best hook point that fired. A site for which none did is left out."""
    paths = {}
    for site, candidates in _CANDIDATE_PATHS.items():
        fired = [path for path in candidates if path in observer.activations]
        if fired:
            paths[site] = fired[0]
    keys_and_values_share_projection = paths.get("v") == "attn.v_norm.hook_in"
    if keys_and_values_share_projection and _KEY_NORM_INPUT in observer.activations:
        paths["k"] = _KEY_NORM_INPUT
    return paths


def _head_site_layouts(
    observer: BlockObserver, paths: Mapping[str, str], n_heads: int, gated_queries: bool
) -> dict[str, SiteLayout]:
    """Return the layouts of z, q, k and v, and of q and k after a norm that spans all heads."""
    d_value = observer.numbers_per_token(paths["z"]) // n_heads
    d_query = observer.numbers_per_token(paths["q"]) // n_heads if "q" in paths else 0
    if gated_queries:
        d_query //= 2  # The other half is the gate.
    widths = {"z": d_value, "q": d_query, "k": d_query, "v": d_value}

    layouts = {}
    for site in HEAD_SITES:
        if site not in paths or not widths[site]:
            continue
        path = paths[site]
        layouts[site] = SiteLayout(
            path,
            width=widths[site],
            n_heads=n_heads if site == "q" else observer.numbers_per_token(path) // widths[site],
            heads_first=getattr(observer.hook_points[path], "pos_dim", None) == 2,
            gated=gated_queries and site == "q",
        )
    for site, normed_site in AFTER_SHARED_NORM.items():
        if site in layouts and normed_site in paths:
            path = paths[normed_site]
            norm_spans_heads = observer.activations[path].shape[-1] > layouts[site].width
            if norm_spans_heads:
                layouts[normed_site] = SiteLayout(path, width=layouts[site].width, n_heads=layouts[site].n_heads)
    return layouts


def _widest_linear_output(block: Any) -> int:
    widest = 0
    for module in block.modules():
        if isinstance(module, nn.Linear):
            widest = max(widest, module.out_features)
        elif type(module).__name__ == "Conv1D":  # GPT-2's linear layer, whose `nf` is its number of output features.
            widest = max(widest, module.nf)
    return widest


def _scratch_bytes(bridge: Any, tokens: Int[Tensor, "batch pos"]) -> int:
    """Run the model, and return the size of its largest tensor with four or more axes, in bytes per example."""
    with _LargestTensorMode() as mode:
        bridge(tokens, use_cache=False, output_attentions=False)
    return mode.bytes_per_example


class _LargestTensorMode(TorchDispatchMode):
    """Sees each torch operation, and keeps the size of the largest new tensor with 4 or more axes, batch first."""

    bytes_per_example = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = op(*args, **(kwargs or {}))
        if isinstance(output, Tensor) and not op.is_view and output.ndim > 3 and len(output) == BATCH_SIZE:
            self.bytes_per_example = max(self.bytes_per_example, output.nbytes // BATCH_SIZE)
        return output
