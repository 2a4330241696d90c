"""The hooks that a caller has put on a model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from circuits.probe.model.pytorch.temporary_hooks import overridden

# The modules in which hooks are written that are not the caller's: those of a fresh bridge, and of torch's profilers.
_LIBRARIES = (
    "torch.",
    "transformers.",
    "transformer_lens.model_bridge.generalized_components",
    "transformer_lens.model_bridge.component_setup",
    "circuits.probe.model.bridge.alibi",
)
_FORKS = ("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in")
TABLES = ("_forward_hooks", "_forward_pre_hooks")


def modules_of(bridge: Any) -> dict[Any, str]:
    """Every module with a name of it, the bridge's where it has one."""
    return {module: name for root in (bridge.original_model, bridge) for name, module in root.named_modules()}


def hooked_places(bridge: Any) -> list[str]:
    """The names of the modules that carry the caller's hooks, or an ablation that lasts."""
    places = [name for module, name in modules_of(bridge).items() if any(_callers(module, table) for table in TABLES)]
    if has_global_hooks():
        places.append("every module")
    return places


def has_global_hooks() -> bool:
    everywhere = nn.modules.module._global_forward_hooks | nn.modules.module._global_forward_pre_hooks
    return any(map(_is_callers, everywhere.values()))


def hooks_on(module: nn.Module) -> list[Any]:
    """The hooks of the caller's own making. Those of `circuits.ablated` are not among them."""
    hooks = [vars(module)[table][key] for table in TABLES for key in _callers(module, table)]
    return [hook for hook in hooks if not hasattr(hook, "ablation")]


@contextmanager
def noting_edits(bridge: Any) -> Iterator[list[Any]]:
    """Yields a list that gains each of the caller's hooks which returns a value, or writes to what it is given."""
    editing: list[Any] = []

    def spy(hook: Any, module: nn.Module, *given: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]
        versions = [tensor._version for tensor in tensors]
        returned = hook(module, *given)
        if returned is not None or versions != [tensor._version for tensor in tensors]:
            editing.append(hook)
        return returned

    with ExitStack() as stack:
        for module in modules_of(bridge):
            for name in TABLES:
                table = vars(module)[name]
                for key in _callers(module, name):
                    if not hasattr(table[key], "ablation"):
                        stack.enter_context(overridden(table, key, partial(spy, table[key])))
        yield editing


def carry_over(module: nn.Module, stand_in: nn.Module) -> None:
    """Moves the caller's hooks to the component that the bridge calls in place of their module."""
    for key in _callers(module, "_forward_pre_hooks"):
        hook = _CarriedHook(module._forward_pre_hooks.pop(key), module)
        stand_in.register_forward_pre_hook(hook, with_kwargs=key in module._forward_pre_hooks_with_kwargs)
    for key in _callers(module, "_forward_hooks"):
        hook = _CarriedHook(module._forward_hooks.pop(key), module)
        stand_in.register_forward_hook(hook, with_kwargs=key in module._forward_hooks_with_kwargs)


@dataclass(eq=False)
class _CarriedHook:
    """A hook that is still handed the module which it was written for."""

    hook: Callable[..., Any]
    module: nn.Module

    def __call__(self, _stand_in: nn.Module, *arguments: Any) -> Any:
        return self.hook(self.module, *arguments)


def has_forks(bridge: Any) -> bool:
    """The per-head forks that hooks use."""
    return any(getattr(bridge.cfg, flag, False) for flag in _FORKS)


@contextmanager
def suspended(bridge: Any) -> Iterator[None]:
    """For short runs that look at the model itself. The caller's hooks may be written for the task's shape."""
    with ExitStack() as stack:
        for module in modules_of(bridge):
            for table in TABLES:
                if theirs := _callers(module, table):
                    others = type(vars(module)[table])(
                        (k, v) for k, v in vars(module)[table].items() if k not in theirs
                    )
                    stack.enter_context(overridden(vars(module), table, others))
        yield


def _callers(module: nn.Module, table: str) -> list[int]:
    through_the_library = {handle.hook.id: handle.user_hook for handle in vars(module).get("fwd_hooks", ())}
    return [key for key, hook in vars(module)[table].items() if _is_callers(through_the_library.get(key, hook))]


def _is_callers(hook: Any) -> bool:
    if hasattr(hook, "ablation"):  # A copy of the model keeps these hooks after their block has ended.
        return hook.ablation.active
    return not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_LIBRARIES)
