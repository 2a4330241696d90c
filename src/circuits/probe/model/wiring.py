"""The adapter: where things are in a TransformerBridge. No module outside this package knows a hook's name."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge

from circuits.cost.windows import layer_windows
from circuits.errors import CircuitsError, require
from circuits.probe.model import loading
from circuits.probe.model.finite import Totals
from circuits.probe.model.hooks import Hook, bare, hooked, wrapped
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
ORDER = tuple(_PATHS)  # In which a block computes them.

# The modules in which hooks are written that change no number: those of a fresh bridge, and of torch's profilers.
_LIBRARY_HOOKS = (
    "torch.",
    "transformers.",
    "transformer_lens.model_bridge.generalized_components",
    "transformer_lens.model_bridge.component_setup",
)

Site = tuple[str, int]
Record = dict[Site, Tensor]


class Wiring:
    def __init__(self, bridge: TransformerBridge) -> None:
        self.bridge, cfg = bridge, bridge.cfg
        self.name: str = cfg.model_name
        self.config: dict[str, Any] = {}
        if hasattr(bridge.original_model, "config"):
            loading.require_decoder(self.name, bridge.original_model.config)
            self.config = bridge.original_model.config.get_text_config().to_dict()
        self.blocks: list[Any] = list(bridge.blocks)
        self.modules: list[Any] = list(dict.fromkeys([*bridge.modules(), *bridge.original_model.modules()]))
        self.n_layers, self.n_heads = len(self.blocks), int(cfg.n_heads)
        self.n_groups = int(cfg.n_key_value_heads or cfg.n_heads)
        self.d_model, self.d_head, self.n_ctx = int(cfg.d_model), int(cfg.d_head), int(cfg.n_ctx)
        self.d_vocab = int(bridge.W_E.shape[0])
        self.device, self.dtype = bridge.W_E.device, bridge.W_E.dtype
        self.has_mlp = all("mlp" in block._modules for block in self.blocks) and not cfg.attn_only
        self.d_mlp = int(cfg.d_mlp or 4 * cfg.d_model) if self.has_mlp else 0
        self.rotary: bool = cfg.positional_embedding_type == "rotary"
        self.known: dict[object, Any] = {}  # What `trials` has found out in this call.
        # Changes when the caller swaps a module or a `forward`, moves the model, or edits its config.
        self.structure = hash(
            (
                *((id(m), id(type(m).forward), id(vars(m).get("forward"))) for m in self.modules),
                self.dtype,
                self.device,
                repr(self.config),
            )
        )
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
        whole: bool = True,
    ) -> Float[Tensor, "batch n vocab"]:
        """One pass of the bridge. Logits are computed only at the positions `read`, or from what a function
        `read` makes of the final stream.

        A hook that never fires is an error, and so are numbers that are not finite. If not `whole`, some
        activations are not computed, and only those that lead to the logits are looked at.
        """
        silent: set[Site] = set()
        totals = Totals()

        def select(stream: Tensor) -> Tensor | None:
            if whole:
                totals.note("the final residual stream", stream)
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
            for layer in range(self.n_layers * whole):
                for name, part in (("z", "attention"), ("resid_post", "residual stream")):
                    note = partial(totals.note, f"the {part} of layer {layer}")
                    stack.enter_context(hooked(self.point(name, layer), note))
            stack.enter_context(hooked(self.bridge.unembed.hook_in, select))
            logits = self.bridge(
                tokens.to(self.device), past_key_values=cache, use_cache=cache is not None, output_attentions=False
            )
        for name, layer in silent:
            raise CircuitsError(f"the hook on {name!r} in layer {layer} of {self.name} never fired")
        totals.note_logits("a logit", logits)
        totals.require_finite("the numbers overflow in this dtype, or a hook has changed them")
        return logits

    def final_stream(
        self, tokens: Int[Tensor, "batch pos"], hooks: Iterable[tuple[Site, Hook]] = (), whole: bool = True
    ) -> Float[Tensor, "batch pos d_model"]:
        """What the unembedding would read."""
        kept = []

        def keep(stream: Tensor) -> Tensor:
            kept.append(stream)
            return stream[:, :0]

        self.run(tokens, hooks, keep, whole=whole)
        return kept[0]

    def rehearsed(
        self, layer: int, rehearsal: Callable[[], AbstractContextManager[Any]]
    ) -> AbstractContextManager[None]:
        """The layer's attention runs twice: first inside `rehearsal`, for its hooks alone, and then for real."""

        def twice(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with rehearsal():
                own(*args, **kwargs)
            return own(*args, **kwargs)

        return wrapped(self.blocks[layer].attn, twice)

    def recording(self, sites: Iterable[Site]) -> tuple[Record, list[tuple[Site, Hook]]]:
        """An empty record, and the hooks that fill it."""
        record: Record = {}
        return record, [(site, partial(record.__setitem__, site)) for site in sorted(set(sites))]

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

    @property
    def head(self) -> nn.Linear:
        return self.bridge.unembed.original_component

    @property
    def logit_bias(self) -> Float[Tensor, "vocab"]:
        return self.bridge.b_U

    @cached_property
    def mean_unembedding(self) -> Float[Tensor, "d_model"]:
        return self.bridge.W_U.T.mean(0).float()

    def project(self, site: str, layer: int, resid: Float[Tensor, "batch pos d_model"]) -> Tensor:
        """The queries, keys or values [batch, pos, head * d_head] that a layer makes of a residual stream."""
        linear = getattr(self.blocks[layer].attn, site).original_component
        return bare(linear)(self.normalised(resid, "pre", layer))

    def output(self, layer: int, z: Float[Tensor, "batch pos head d_head"]) -> Float[Tensor, "batch pos d_model"]:
        return bare(self.blocks[layer].attn.o.original_component)(z.flatten(-2))

    def write(self, layer: int, z: Float[Tensor, "batch pos head d_head"]) -> Float[Tensor, "batch pos d_model"]:
        """What a layer's attention adds to the residual stream."""
        return self.normalised(self.output(layer, z), "post", layer)

    @cached_property
    def watched(self) -> bool:
        """Whether the caller has hooks on the model, or has switched on the per-head forks that hooks use."""
        flags = ("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in")
        if any(getattr(self.bridge.cfg, flag, False) for flag in flags):
            return True
        everywhere = nn.modules.module
        hooks = {**everywhere._global_forward_hooks, **everywhere._global_forward_pre_hooks}
        for module in self.modules:
            hooks |= {**module._forward_hooks, **module._forward_pre_hooks}
            hooks |= {handle.hook.id: handle.user_hook for handle in vars(module).get("fwd_hooks", ())}
        homes = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks.values())
        return not all(home.startswith(_LIBRARY_HOOKS) for home in homes)

    def can_chunk(self, length: int) -> bool:
        """Native models accept a KV cache and ignore it. LongRoPE changes its frequencies past a certain length,
        which would leave the cached keys on the old ones."""
        rope = self.config.get("rope_parameters") or {}
        switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else length
        return bool(self.config) and length <= switch

    def skipped(self, layer: int, returns: int) -> AbstractContextManager[None]:
        """The block passes its input on: bare, or first in a tuple of length `returns`."""

        def skip(_own: Any, hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
            return (hidden_states, *[None] * (returns - 1)) if returns else hidden_states

        return wrapped(self.blocks[layer], skip)
