"""The hooks that a caller has put on a model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from circuits.probe.model.hooks import overridden

# The modules in which hooks are written that change no number: those of a fresh bridge, and of torch's profilers.
_LIBRARIES = (
    "torch.",
    "transformers.",
    "transformer_lens.model_bridge.generalized_components",
    "transformer_lens.model_bridge.component_setup",
)
_FORKS = ("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in")
_TABLES = ("_forward_hooks", "_forward_pre_hooks")


def modules_of(bridge: Any) -> dict[Any, str]:
    """Every module with a name of it, the bridge's where it has one."""
    return {module: name for root in (bridge.original_model, bridge) for name, module in root.named_modules()}


def hooked_places(bridge: Any) -> list[str]:
    everywhere = nn.modules.module._global_forward_hooks | nn.modules.module._global_forward_pre_hooks
    places = [name for module, name in modules_of(bridge).items() if any(_callers(module, table) for table in _TABLES)]
    return places + ["every module"] * any(map(_is_callers, everywhere.values()))


def hooks_on(module: nn.Module) -> list[Any]:
    return [vars(module)[table][key] for table in _TABLES for key in _callers(module, table)]


def has_forks(bridge: Any) -> bool:
    """The per-head forks that hooks use."""
    return any(getattr(bridge.cfg, flag, False) for flag in _FORKS)


@contextmanager
def suspended(bridge: Any) -> Iterator[None]:
    """For short runs that look at the model itself. The caller's hooks may be written for the task's shape."""
    with ExitStack() as stack:
        for module in modules_of(bridge):
            for table in _TABLES:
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
    return not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_LIBRARIES)
