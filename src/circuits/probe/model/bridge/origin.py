"""Record which checkpoint and LoRA adapters a `TransformerBridge` was loaded from, so that results can name them."""

from dataclasses import dataclass

from transformer_lens.model_bridge import TransformerBridge


@dataclass(frozen=True)
class Origin:
    """Where a bridge's weights came from, which TransformerLens does not record.

    Attributes:
        revision: The branch, tag, commit or training step that the user asked for.
        commit: The commit on the Hugging Face hub that was read. A folder has none.
        adapters: The names of the LoRA (or other peft) adapters, in the order in which they were applied.
        base_commit: The base model's commit, if `commit` is that of an adapter.
        no_tokenizer_reason: Why no tokenizer was attached, such as "none is cached, and the hub cannot be reached".
            It is None if the bridge has a tokenizer, or if the model simply came without one.
    """

    revision: str | None = None
    commit: str | None = None
    adapters: tuple[str, ...] = ()
    base_commit: str | None = None
    no_tokenizer_reason: str | None = None


def origin_of(bridge: TransformerBridge) -> Origin:
    """Return the bridge's origin. It is empty for a bridge that the user made with TransformerLens."""
    # Not `getattr`, with which a bridge looks for a missing attribute on the transformers model that it wraps.
    return vars(bridge).get("_origin", Origin())


def set_origin(bridge: TransformerBridge, origin: Origin) -> None:
    """Store the origin on the bridge itself, so that a copy of the bridge has it too."""
    vars(bridge)["_origin"] = origin
