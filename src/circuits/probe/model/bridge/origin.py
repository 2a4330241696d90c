"""What a bridge was made from: its revision, its commit and its LoRA adapters."""

from dataclasses import dataclass

from transformer_lens.model_bridge import TransformerBridge


@dataclass(frozen=True)
class Origin:
    """What a bridge was made from, which it does not record itself. `no_tokenizer` says why it has none."""

    revision: str | None = None
    commit: str | None = None
    adapters: tuple[str, ...] = ()
    base_commit: str | None = None
    no_tokenizer: str | None = None


def origin_of(bridge: TransformerBridge) -> Origin:
    return vars(bridge).get("_origin", Origin())


def set_origin(bridge: TransformerBridge, origin: Origin) -> None:
    """Keeps it on the bridge itself, so that a copy has it too."""
    vars(bridge)["_origin"] = origin
