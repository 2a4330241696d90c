"""An ablation that lasts: hooks in the caller's own model, for all threads and for any shape of input.

Copies of the model that are made meanwhile share the one `Ablation`, so they are all intact again when it ends.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from circuits.errors import CircuitsError
from circuits.probe.model.bridge import layers
from circuits.probe.model.pytorch import user_hooks
from circuits.probe.nodes import AnyNode

Site = tuple[str, int]


@dataclass(eq=False)
class Ablation:
    """At each site, the numbers in `masks` are replaced by those in `fills`. Heads lie side by side in both."""

    nodes: tuple[AnyNode, ...]
    method: str
    masks: dict[Site, Bool[Tensor, "width"]]
    fills: dict[Site, Float[Tensor, "*width"]]
    active: bool = True
    _handles: list[RemovableHandle] = field(default_factory=list)

    def hook_bridge(self, bridge: Any) -> None:
        for site in self.masks:
            self._handles.append(_hook_point(bridge, site).register_forward_hook(_Hook(self, site)))

    def hook_transformers_model(self, model: nn.Module, twin: Any) -> None:
        """Hooks the modules of `model` that the sites of its bridged `twin` stand for."""
        for site in self.masks:
            module, at_input = _counterpart(model, twin, _hook_point(twin, site))
            if at_input:
                handle = module.register_forward_pre_hook(_InputHook(self, site), with_kwargs=True)
            else:
                handle = module.register_forward_hook(_Hook(self, site))
            self._handles.append(handle)

    def end(self) -> None:
        self.active = False
        while self._handles:
            self._handles.pop().remove()

    def apply(self, site: Site, value: Tensor) -> Tensor:
        if not self.active:
            return value
        return value.where(~self.masks[site].to(value.device), self.fills[site].to(value))

    def __deepcopy__(self, _memo: object) -> "Ablation":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model cannot learn when the block ends, so it is the intact one."""
        return Ablation, (self.nodes, self.method, {}, {}, False)


@dataclass(eq=False)
class _Hook:
    """Ablates a module's output."""

    ablation: Ablation
    site: Site

    def __call__(self, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return (self.ablation.apply(self.site, output[0]), *output[1:])
        return self.ablation.apply(self.site, output)


class _InputHook(_Hook):
    """Ablates a module's input."""

    def __call__(self, _module: nn.Module, args: Any, kwargs: Any) -> Any:
        if args:
            return (self.ablation.apply(self.site, args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": self.ablation.apply(self.site, kwargs["hidden_states"])}


def active_on(modules: Iterable[nn.Module]) -> list[Ablation]:
    """The ablations that are in force on these modules, the outermost block's first."""
    hooks = [item for module in modules for table in user_hooks.TABLES for item in vars(module)[table].items()]
    ablations = [hook.ablation for _, hook in sorted(hooks, key=lambda item: item[0]) if isinstance(hook, _Hook)]
    return [ablation for ablation in dict.fromkeys(ablations) if ablation.active]


def unhook(model: nn.Module) -> None:
    """Takes the hooks of all ablations off a private copy of the caller's model."""
    for module in model.modules():
        for table in (vars(module)[name] for name in user_hooks.TABLES):
            for key in [key for key, hook in table.items() if isinstance(hook, _Hook)]:
                del table[key]


def _hook_point(bridge: Any, site: Site) -> nn.Module:
    name, layer = site
    return layers.hook_point_at(bridge.blocks[layer], layers.describe(bridge)[layer].layouts[name].path)


def _counterpart(model: nn.Module, twin: Any, point: nn.Module) -> tuple[nn.Module, bool]:
    """The module of `model` at whose input or output the twin's hook point lies, and whether it is the input."""
    component = next(
        module
        for module in user_hooks.modules_of(twin)
        if point in (module._modules.get("hook_in"), module._modules.get("hook_out"))
    )
    theirs = dict(model.named_modules(remove_duplicate=False))
    for name, module in twin.original_model.named_modules(remove_duplicate=False):
        # The twin's modules have the same names, apart from those of the bridge's wrappers.
        if module is component.original_component and (name := name.replace("._original_component", "")) in theirs:
            return theirs[name], point is component._modules.get("hook_in")
    raise CircuitsError(f"in {twin.cfg.model_name}, only what circuits.load returns can stay ablated")
