"""What each layer of a model is, found by watching one short run. No family is known by name."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from circuits.cost.attention_windows import AttentionWindow, layer_kinds, layer_windows, settings
from circuits.errors import require
from circuits.probe.model.pytorch import lora, user_hooks, weight_storage
from circuits.probe.model.pytorch.temporary_hooks import output_hook, uncalled_modules

# Head sites are [batch, pos, head, width], `pattern` is [batch, head, query, key], and the others are
# [batch, pos, d_model]. With grouped queries, `k` and `v` have one entry per group.
HEAD_SITES = ("z", "q", "k", "v")
# A layer has these only if one norm spans all of its heads, as in OLMo 2. A head's own query or key comes after it.
AFTER_SHARED_NORM = {"q": "q_normed", "k": "k_normed"}
PER_HEAD_SITES = (*HEAD_SITES, *AFTER_SHARED_NORM.values())
# In the order in which a block computes them, each with the hook points that may hold it.
_PATHS = {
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
SITE_ORDER = tuple(_PATHS)
_KEYS_ALONE = "attn.k_norm.hook_in"  # Where one projection makes keys and values, they part at their norms.
_BATCH, _LENGTH = 2, 7
_known: WeakKeyDictionary[object, tuple[int, tuple["LayerInfo", ...]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class SiteLayout:
    """Where a site is, and how the tensor there holds `count` heads of `width`. Other sites have no count."""

    path: str
    width: int
    count: int = 0
    heads_first: bool = False
    gated: bool = False  # Each head's query is followed by as many numbers for the gate on its output.

    def view(self, raw: Tensor, batch: int, length: int) -> Tensor:
        if not self.count:
            return raw.reshape(batch, length, -1)
        return (
            raw.transpose(1, 2) if self.heads_first else raw.reshape(batch, length, self.count, -1)[..., : self.width]
        )

    def restore(self, changed: Tensor, raw: Tensor) -> Tensor:
        if self.gated:
            changed = torch.cat([changed, raw.reshape(*changed.shape[:-1], -1)[..., self.width :]], dim=-1)
        return changed.transpose(1, 2) if self.heads_first else changed.reshape(raw.shape)


@dataclass(frozen=True)
class LayerInfo:
    layouts: dict[str, SiteLayout]  # Only the sites that it has.
    heads: int
    window: AttentionWindow
    device: torch.device
    mixes_positions: bool  # Something other than attention, such as a convolution, reads other positions.
    widest: int  # The most numbers that any of its modules gives for one token.
    scratch: int = 0  # The largest tensor, in bytes, that a mixer makes for one chunk of one example.

    def per_head_site(self, site: str) -> str:
        """Where a head's query, key, value or output can be changed without reaching the other heads."""
        normed = AFTER_SHARED_NORM.get(site, site)
        return normed if normed in self.layouts else site

    @property
    def has_qkv_projections(self) -> bool:
        """Whether its queries, keys and values each come straight out of a linear layer of their own."""
        return all(site in self.layouts and self.layouts[site].path == _PATHS[site][0] for site in "qkv")


def hook_point_at(block: Any, path: str) -> nn.Module:
    return attrgetter(block.hook_aliases.get(path, path))(block)


def config_of(bridge: Any) -> dict[str, Any]:
    """Empty for a native model."""
    return settings(bridge.original_model.config) if hasattr(bridge.original_model, "config") else {}


def structure(bridge: Any) -> int:
    """Changes when the caller swaps a module or a `forward`, moves the model, or edits its config."""
    modules = ((id(one), id(type(one).forward), id(vars(one).get("forward"))) for one in user_hooks.modules_of(bridge))
    weights = ((weight.dtype, weight.device) for weight in bridge.parameters())
    return hash(
        (*modules, *weights, lora.active(bridge.original_model), repr(config_of(bridge)), user_hooks.has_forks(bridge))
    )


def describe(bridge: Any, key: int | None = None) -> tuple[LayerInfo, ...]:
    """Refuses a model whose attention cannot be studied. `key` is its `structure`."""
    key = structure(bridge) if key is None else key
    if bridge not in _known or _known[bridge][0] != key:
        with user_hooks.suspended(bridge):
            _known[bridge] = key, _describe(bridge)
    return _known[bridge][1]


def _describe(bridge: Any) -> tuple[LayerInfo, ...]:
    name, config = bridge.cfg.model_name, config_of(bridge)
    blocks = list(bridge._modules.get("blocks", ()))
    require(blocks and "unembed" in bridge._modules, f"{name} is no single stack of blocks under one output head")
    sights, watchers = layer_windows(config, len(blocks)), [_Watcher(block, bridge.cfg.d_model) for block in blocks]
    device = weight_storage.device_of(bridge.embed.modules(), torch.device("cpu"))
    length = min(_LENGTH, bridge.cfg.n_ctx)
    tokens = (torch.arange(1, length + 1, device=device) % bridge.cfg.d_vocab).repeat(_BATCH, 1)
    with ExitStack() as stack:
        for watcher in watchers:
            watcher.watch(stack, length)
        bypassed = stack.enter_context(
            uncalled_modules(one for block in blocks for one in lora.unmerged(block._modules.get("attn")))
        )
        bridge(tokens, use_cache=False, output_attentions=False)
    require(
        not bypassed,
        f"this bridge of {name} leaves out an adapter on its attention: pass the transformers model itself",
    )

    mixes = [watcher.mixes_positions() for watcher in watchers]
    with _Largest() as largest:
        if any(mixes):
            bridge(tokens, use_cache=False, output_attentions=False)
    layers = []
    for index, (watcher, sight) in enumerate(zip(watchers, sights, strict=True)):
        where = f"layer {index} of {name}"
        require(max(watcher.calls.values(), default=1) == 1, f"{where} runs more than once in a pass")
        pattern = watcher.seen.get(_PATHS["pattern"][0])
        attends = pattern is not None or "attn.hook_in" in watcher.seen or (layer_kinds(config) and sight)
        if attends:
            exposed = pattern is not None and _PATHS["z"][0] in watcher.seen
            require(exposed, f"TransformerLens does not expose the attention heads of {where}")
            assert pattern is not None
            require(pattern.shape[-2:] == (length, length), f"the keys of {where} are not the tokens' positions")
            require(not (pattern.triu(1) > 0).any(), f"{name} is not causal: {where} attends to later tokens")
        heads = pattern.shape[1] if pattern is not None else 0
        place = weight_storage.device_of(watcher.block.modules(), device)
        points = watcher.layouts(heads, length, getattr(bridge.cfg, "gated_q_proj", False))
        layers.append(
            LayerInfo(points, heads, sight or AttentionWindow(), place, mixes[index], watcher.widest, largest.bytes)
        )
    require(any(layer.heads for layer in layers), f"{name} has no attention heads that TransformerLens exposes")
    return tuple(layers)


class _Watcher:
    """One block in the short run. Its two examples enter it differing in their first position alone, and its heads
    are silenced: if later positions leave it different, something else has mixed them."""

    def __init__(self, block: Any, d_model: int) -> None:
        self.block, self.d_model, self.widest = block, d_model, 0
        self.seen: dict[str, Tensor] = {}
        self.calls: Counter[str] = Counter()

    def watch(self, stack: ExitStack, length: int) -> None:
        for path in (*(path for paths in _PATHS.values() for path in paths), _KEYS_ALONE):
            try:
                stack.enter_context(output_hook(hook_point_at(self.block, path), partial(self._note, path, length)))
            except AttributeError:
                continue
        for module in self.block.modules():
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
                self.widest = max(self.widest, getattr(module, "nf", None) or module.out_features)

    def _note(self, path: str, length: int, value: Any) -> Tensor | None:
        if not isinstance(value, Tensor):
            return None
        self.seen[path] = value
        self.calls[path] += path in ("hook_in", "attn.hook_pattern", "attn.o.hook_in")
        if path == "hook_in" and value.shape == (_BATCH, length, self.d_model):
            return torch.stack([value[0], torch.cat([-value[0, :1].roll(1, -1), value[0, 1:]])])
        return torch.zeros_like(value) if path == "attn.o.hook_in" else None

    def mixes_positions(self) -> bool:
        out = self.seen.get("hook_out")
        if out is None or out.ndim != 3:
            return False
        first, second = out[:, 1:].float()
        return bool(((first - second).norm(dim=-1) > max(1e-5, torch.finfo(out.dtype).eps) * first.norm(dim=-1)).any())

    def layouts(self, heads: int, length: int, gated: bool) -> dict[str, SiteLayout]:
        paths = {site: path for site, options in _PATHS.items() for path in reversed(options) if path in self.seen}
        if paths.get("v") == "attn.v_norm.hook_in" and _KEYS_ALONE in self.seen:
            paths["k"] = _KEYS_ALONE
        each = {site: self.seen[path].numel() // (_BATCH * length) for site, path in paths.items()}
        points = {site: SiteLayout(path, each[site]) for site, path in paths.items() if each[site] == self.d_model}
        points = {site: point for site, point in points.items() if site not in (*PER_HEAD_SITES, "pattern")}
        if "mlp" not in points and getattr(self.block._modules.get("mlp"), "original_component", None) is not None:
            points["mlp"] = SiteLayout("mlp.hook_out", self.d_model)  # It did not fire, which a hook there will report.
        if heads:
            points["pattern"] = SiteLayout(paths["pattern"], 0)
            query = each["q"] // heads // (1 + gated) if "q" in each else 0
            widths = {"z": each["z"] // heads, "v": each["z"] // heads, "q": query, "k": query}
            for site in (site for site in HEAD_SITES if site in paths and widths[site]):
                heads_first = getattr(hook_point_at(self.block, paths[site]), "pos_dim", None) == 2
                count = heads if site == "q" else each[site] // widths[site]
                points[site] = SiteLayout(paths[site], widths[site], count, heads_first, gated and site == "q")
            for site, normed in AFTER_SHARED_NORM.items():
                if site in points and normed in paths and self.seen[paths[normed]].shape[-1] > points[site].width:
                    points[normed] = SiteLayout(paths[normed], points[site].width, points[site].count)
        return points


class _Largest(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = op(*args, **kwargs or {})
        if isinstance(made, Tensor) and not op.is_view and made.ndim > 3 and len(made) == _BATCH:
            self.bytes = max(self.bytes, made.nbytes // _BATCH)
        return made
