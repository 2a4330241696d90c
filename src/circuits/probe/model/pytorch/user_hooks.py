"""Find, watch, move and suspend the hooks that the user has put on a model.

A model can carry three kinds of forward hook, which this file tells apart:

- Hooks that torch, transformers or TransformerLens add for themselves. They are known by the Python module in which
  they are defined, and are ignored.
- Hooks that the user wrote, added with torch's `register_forward_hook` or TransformerLens's `add_hook`.
- Hooks of a `with` block of `circuits.ablated` or `circuits.steered`, known by their attribute `lasting_edit`.

"The user's hooks" are the second kind, and also the third while its block is open. "Hooks that the user wrote" are the
second kind alone.

A `bridge` is TransformerLens's `TransformerBridge`, which wraps the transformers model `bridge.original_model`.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from circuits.probe.model.pytorch.temporary_hooks import overridden

# The attributes in which a torch module keeps its hooks, each a dict from an id to the hook.
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
# Hooks defined in these Python modules are not the user's: a new bridge has them, or torch's profilers add them.
_LIBRARY_PREFIXES = (
    "torch.",
    "transformers.",
    "transformer_lens.model_bridge.generalized_components",
    "transformer_lens.model_bridge.component_setup",
    "circuits.probe.model.bridge.alibi",
)
# Flags of a bridge's config that switch on further hook points, such as `hook_result` and `hook_q_input`.
_OPTIONAL_HOOK_FLAGS = ("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in")


def modules_of(bridge: Any) -> dict[Any, str]:
    """Return every module of the bridge and of its transformers model, with its name (preferably the bridge's)."""
    names = {}
    for root in (bridge.original_model, bridge):
        for name, module in root.named_modules():
            names[module] = name
    return names


def hooked_module_names(bridge: Any) -> list[str]:
    """Return the names of the modules that carry the user's hooks, and "every module" if there is a global hook."""
    names = []
    for module, name in modules_of(bridge).items():
        if any(_user_hook_ids(module, table) for table in HOOK_TABLES):
            names.append(name)
    if has_global_hooks():
        names.append("every module")
    return names


def has_global_hooks() -> bool:
    """Return whether the user has hooked all modules at once, as with torch's `register_module_forward_hook`."""
    global_hooks = nn.modules.module._global_forward_hooks | nn.modules.module._global_forward_pre_hooks
    return any(_is_user_hook(hook) for hook in global_hooks.values())


def uses_optional_hook_points(bridge: Any) -> bool:
    """Return whether a flag such as `use_attn_result` is on, which adds hook points and changes the forward pass."""
    return any(getattr(bridge.cfg, flag, False) for flag in _OPTIONAL_HOOK_FLAGS)


def hooks_on(module: nn.Module) -> list[Any]:
    """Return the hooks on this module that the user wrote, which leaves out those of `ablated` and `steered`."""
    return [hooks[hook_id] for hooks, hook_id in _user_written_entries(module)]


@contextmanager
def recording_edits(bridge: Any) -> Iterator[list[Any]]:
    """Yield a list to which a hook that the user wrote is added whenever it edits, inside the `with` block.

    A hook edits if it returns a value, or writes in place to a tensor that it is given.
    """
    editing_hooks: list[Any] = []

    def call_and_watch(hook: Any, module: nn.Module, *arguments: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        versions_before = [tensor._version for tensor in tensors]  # Torch counts each tensor's writes in place.
        returned = hook(module, *arguments)
        if returned is not None or versions_before != [tensor._version for tensor in tensors]:
            editing_hooks.append(hook)
        return returned

    with ExitStack() as stack:
        for module in modules_of(bridge):
            for hooks, hook_id in _user_written_entries(module):
                stack.enter_context(overridden(hooks, hook_id, partial(call_and_watch, hooks[hook_id])))
        yield editing_hooks


@contextmanager
def suspended(bridge: Any) -> Iterator[None]:
    """Take the user's hooks off the model inside the `with` block.

    This is for short runs that examine the model itself, on inputs whose shape the user's hooks may not expect.
    Global hooks, which torch keeps outside the model, stay on.
    """
    with ExitStack() as stack:
        for module in modules_of(bridge):
            for table in HOOK_TABLES:
                user_ids = _user_hook_ids(module, table)
                if user_ids:
                    remaining_hooks = vars(module)[table].copy()
                    for hook_id in user_ids:
                        del remaining_hooks[hook_id]
                    stack.enter_context(overridden(vars(module), table, remaining_hooks))
        yield


def move_hooks(module: nn.Module, replacement: nn.Module) -> None:
    """Move the user's hooks from a module to `replacement`, the component that the bridge calls in its place."""
    for hook_id in _user_hook_ids(module, "_forward_pre_hooks"):
        hook = _MovedHook(module._forward_pre_hooks.pop(hook_id), module)
        replacement.register_forward_pre_hook(hook, with_kwargs=hook_id in module._forward_pre_hooks_with_kwargs)
    for hook_id in _user_hook_ids(module, "_forward_hooks"):
        hook = _MovedHook(module._forward_hooks.pop(hook_id), module)
        replacement.register_forward_hook(hook, with_kwargs=hook_id in module._forward_hooks_with_kwargs)


@dataclass(eq=False)
class _MovedHook:
    """A hook that was moved to a module's replacement, and is still passed `module`, for which it was written."""

    hook: Callable[..., Any]
    module: nn.Module

    def __call__(self, _replacement: nn.Module, *arguments: Any) -> Any:
        return self.hook(self.module, *arguments)


def _user_written_entries(module: nn.Module) -> Iterator[tuple[dict[int, Any], int]]:
    """Yield the dict and the id under which the module keeps each hook that the user wrote."""
    for table in HOOK_TABLES:
        hooks = vars(module)[table]
        for hook_id in _user_hook_ids(module, table):
            if not hasattr(hooks[hook_id], "lasting_edit"):
                yield hooks, hook_id


def _user_hook_ids(module: nn.Module, table: str) -> list[int]:
    """Return the ids of the user's hooks in one of the module's `HOOK_TABLES`."""
    if not vars(module)[table]:  # As in nearly all modules.
        return []
    # TransformerLens's `add_hook` registers a wrapper of its own, and lists the wrapped function in `fwd_hooks`.
    wrapped = {handle.hook.id: handle.user_hook for handle in vars(module).get("fwd_hooks", ())}
    return [hook_id for hook_id, hook in vars(module)[table].items() if _is_user_hook(wrapped.get(hook_id, hook))]


def _is_user_hook(hook: Any) -> bool:
    if hasattr(hook, "lasting_edit"):  # A copy of the model keeps these hooks after their block has ended.
        return hook.lasting_edit.active
    function = getattr(hook, "func", hook)  # Looks inside a `functools.partial`.
    defined_in = getattr(function, "__module__", None) or ""
    return not defined_in.startswith(_LIBRARY_PREFIXES)
