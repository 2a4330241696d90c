"""Saving and loading hand-built and trained models (see docs/formats.md).

A model is a folder with its sizes in `circuits.json`, called the manifest, and its weights in safetensors. A training
run adds its checkpoints, its history and a figure.
"""

import os
from dataclasses import fields
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from circuits import torch_modes
from circuits.errors import CircuitsError, one_line, require
from circuits.results import Result
from circuits.store import disk, folder_swap, manifest, outputs
from circuits.store.manifest import CHECKPOINTS, MANIFEST, Sizes
from circuits.store.native_model import (
    embedding_weights,
    is_native,
    layer_weights,
    residual_blocks,
    set_residual_blocks,
    zero_model,
)

WEIGHTS = "weights.safetensors"
HISTORY = "training.json"
FIGURE = "training.html"

# The format stores only sizes, so it cannot hold a model that differs in any of these settings of its config.
_FIXED_SETTINGS = (
    "attn_only",
    "normalization_type",
    "positional_embedding_type",
    "attention_dir",
    "attn_scale",
    "n_key_value_heads",
    "attn_scores_soft_cap",
    "output_logits_soft_cap",
    "d_vocab_out",
)
_FIXED_MLP_SETTINGS = ("act_fn", "gated_mlp")


def save(model: TransformerBridge, folder: disk.PathLike, *, overwrite: bool = False) -> None:
    """Write a hand-built or trained model to a folder, which can then be given wherever a model is taken.

    Args:
        model: A model from `circuits.handbuilt`, or a loaded one that `circuits.train` made.
        folder: Where to write it. The folder is made if it is missing.
        overwrite: Whether to replace a model that is in the folder already.

    Returns:
        Nothing.

    Caveats:
        Overwriting also deletes the old model's checkpoints, training history and training figure. Sizes, weights
        and the names of a hand-built model's blocks are stored, and hooks are not. A transformers model is refused:
        use its own `save_pretrained`.

    Example:
        >>> import circuits
        >>> circuits.save(circuits.load("toy"), "my-model")
        >>> circuits.load("my-model").cfg.n_layers
        2
    """
    sizes = _sizes_of_savable_model(model)
    folder = prepare_folder(folder, overwrite)
    stale = files_of_old_run(folder) if overwrite else []
    with folder_swap.replacing(folder, stale) as draft:  # The draft's files replace the old ones all at once.
        write(model, sizes, draft)


def _sizes_of_savable_model(model: TransformerBridge) -> Sizes:
    """Return a model's sizes, and refuse a model that its sizes and weights do not describe in full."""
    require(not isinstance(model, str | os.PathLike), "this is a model's name: save what circuits.load returns")
    require(not isinstance(model, Result), "this is a result, and no model: use circuits.save_result")
    refusal = "only hand-built and trained models are saved this way"
    require(
        isinstance(model, TransformerBridge),
        f"{refusal}: call this model's own save_pretrained(folder), and its tokenizer's",
    )
    require(
        is_native(model),
        f"{refusal}, and a bridge cannot save itself: load the model with transformers, make any changes there, "
        "and call save_pretrained(folder) on that model and on its tokenizer",
    )
    config_sizes = {field.name: getattr(model.cfg, field.name) for field in fields(Sizes)}
    if model.cfg.attn_only:
        config_sizes["d_mlp"] = 0
    sizes = Sizes(**config_sizes)

    settings = list(_FIXED_SETTINGS)
    if sizes.d_mlp:
        settings += _FIXED_MLP_SETTINGS
    config_after_loading = zero_model(sizes, name="").cfg  # Loading builds this model, and fills in its weights.
    require(
        all(getattr(model.cfg, name) == getattr(config_after_loading, name) for name in settings),
        f"{refusal}, and this one has other norms, positions or activations",
    )
    return sizes


def prepare_folder(folder: disk.PathLike, overwrite: bool) -> Path:
    """Make the folder for a model. One that already holds a model is refused, unless `overwrite` is set."""
    folder = Path(folder)
    folder_swap.finish(folder)  # Completes an earlier save that was cut short.
    require(not (folder / "config.json").exists(), f"{folder} holds a transformers model: choose another folder")
    holds_model = any((folder / name).exists() for name in (MANIFEST, WEIGHTS, CHECKPOINTS))
    require(
        overwrite or not holds_model, f"{folder} already holds a model: choose another folder, or ask to overwrite it"
    )
    for path in (folder / MANIFEST, folder / WEIGHTS, *files_of_old_run(folder)):
        disk.require_not_read_only(path)
    return disk.make_folder(folder)


def files_of_old_run(folder: Path) -> list[Path]:
    """Return the checkpoints' files, the history and the figure that a training run left in the folder.

    They are deleted when the run's model is replaced. A user's own file of the same name is not among them.
    """
    files = []
    for checkpoint in manifest.checkpoint_folders(folder).values():
        files += [checkpoint / MANIFEST, checkpoint / WEIGHTS]
    if outputs.is_earlier_output(folder / HISTORY, outputs.TRAINING_HISTORY):
        files.append(folder / HISTORY)
    if outputs.is_earlier_output(folder / FIGURE, outputs.PAGE):
        files.append(folder / FIGURE)
    return files


def write(model: TransformerBridge, sizes: Sizes, folder: Path) -> None:
    """Write a model's weights and manifest into a folder that exists, replacing any that are there."""
    tensors = {name: weight.cpu().contiguous() for name, weight in _named_weights(model).items()}
    disk.write(folder / WEIGHTS, safetensors.torch.save(tensors))
    manifest.write(folder, sizes, residual_blocks(model))


@torch_modes.default_modes()
def load_saved_model(folder: Path, name: str) -> TransformerBridge:
    """Load the model in a folder onto the CPU, and call it `name`."""
    sizes = manifest.read(folder)
    blocks = manifest.read_residual_blocks(folder, sizes)
    damaged = f"the model in {folder} is damaged"
    try:
        # The bytes are read here because safetensors refuses some paths, such as those that are not UTF-8.
        stored = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    except (OSError, SafetensorError) as error:
        raise CircuitsError(f"{damaged}: {one_line(error)}") from error
    # A manifest that claims thousands of layers is refused before they are built.
    last_layer_key = f"blocks.{sizes.n_layers - 1}.W_Q"
    require(last_layer_key in stored, f"{damaged}: it lacks {last_layer_key}")

    model = zero_model(sizes, name)
    for key, weight in _named_weights(model).items():
        require(
            key in stored and stored[key].shape == weight.shape,
            f"{damaged}: it lacks {key} of shape {list(weight.shape)}",
        )
        weight.copy_(stored[key])
    set_residual_blocks(model, blocks)
    return model


def _named_weights(model: TransformerBridge) -> dict[str, Tensor]:
    """Return a writable view of each weight, by its name in the file.

    The names, such as "blocks.0.W_Q", are this format's own, so stored models still load if TransformerLens renames
    the keys of its state dict.
    """
    views = embedding_weights(model)
    for layer, weights in enumerate(layer_weights(model)):
        views |= {f"blocks.{layer}.{name}": view for name, view in weights.items()}
    return {name: view.detach() for name, view in views.items()}
