"""Hand-built and trained models on disk: versioned JSON and safetensors (see docs/formats.md)."""

import os
from dataclasses import fields
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from circuits import torch_modes
from circuits.errors import CircuitsError, one_line, require
from circuits.store import disk, folder_swap, manifest, outputs
from circuits.store.manifest import CHECKPOINTS, MANIFEST, Sizes
from circuits.store.native_model import blank, mlp_weights

WEIGHTS = "weights.safetensors"
HISTORY = "training.json"
FIGURE = "training.html"
RUN_FILES = {HISTORY: outputs.TRAINING_HISTORY, FIGURE: outputs.PAGE}
# The format stores sizes only, so a model that differs from ours in any of these cannot be saved in it.
_FIXED_SETTINGS = (
    *("attn_only", "normalization_type", "positional_embedding_type", "attention_dir", "attn_scale"),
    *("n_key_value_heads", "attn_scores_soft_cap", "output_logits_soft_cap", "d_vocab_out"),
)


def claim(folder: disk.PathLike, overwrite: bool) -> Path:
    """Makes the folder for a model. One that already holds a model is refused, unless `overwrite` is given."""
    folder_swap.finish(folder := Path(folder))
    require(not (folder / "config.json").exists(), f"{folder} holds a transformers model: choose another folder")
    require(
        overwrite or not any((folder / name).exists() for name in (MANIFEST, WEIGHTS, CHECKPOINTS)),
        f"{folder} already holds a model: choose another folder, or ask to overwrite it",
    )
    for path in (folder / MANIFEST, folder / WEIGHTS, *files_of_old_run(folder)):
        disk.require_not_read_only(path)
    return disk.make_folder(folder)


def files_of_old_run(folder: Path) -> list[Path]:
    """The checkpoints, history and figure that an earlier run left. They go when its model is replaced."""
    checkpoints = [path.parent for path in folder.glob(f"{CHECKPOINTS}/*/{MANIFEST}")]
    found = [checkpoint / name for checkpoint in checkpoints for name in (MANIFEST, WEIGHTS)]
    return found + [folder / name for name, kind in RUN_FILES.items() if outputs.is_earlier_output(folder / name, kind)]


def save(model: TransformerBridge, folder: disk.PathLike, *, overwrite: bool = False) -> None:
    """Writes a hand-built or trained model to a folder, which then loads wherever a model is taken.

    With `overwrite` it replaces the model that is there, and that model's checkpoints and history go too.
    """
    require(not isinstance(model, str | os.PathLike), "this is a model's name: save what circuits.load returns")
    refusal = "only hand-built and trained models are saved this way"
    require(
        isinstance(model, TransformerBridge),
        f"{refusal}: call this model's own save_pretrained(folder), and its tokenizer's",
    )
    require(
        model.cfg.architecture == "TransformerLensNative",
        f"{refusal}, and a bridge cannot save itself: load the model with transformers, make any changes there, "
        "and call save_pretrained(folder) on that model and on its tokenizer",
    )
    own = {field.name: getattr(model.cfg, field.name) for field in fields(Sizes)}
    sizes = Sizes(**own | {"d_mlp": 0} if model.cfg.attn_only else own)
    settings = _FIXED_SETTINGS + ("act_fn", "gated_mlp") * bool(sizes.d_mlp)
    reference = blank(sizes, "").cfg
    require(
        all(getattr(model.cfg, name) == getattr(reference, name) for name in settings),
        f"{refusal}, and this one has other norms, positions or activations",
    )

    folder = claim(folder, overwrite)
    with folder_swap.replacing(folder, files_of_old_run(folder) if overwrite else []) as draft:
        write(model, sizes, draft)


def write(model: TransformerBridge, sizes: Sizes, folder: Path) -> None:
    tensors = {name: weight.cpu().contiguous() for name, weight in _weights(model).items()}
    disk.write(folder / WEIGHTS, safetensors.torch.save(tensors))
    manifest.write(folder, sizes)


@torch_modes.default_modes()
def restore(folder: Path, name: str) -> TransformerBridge:
    sizes = manifest.read(folder)
    try:
        stored = safetensors.torch.load((folder / WEIGHTS).read_bytes())  # By name, it would refuse some folders.
    except (OSError, SafetensorError) as error:
        raise CircuitsError(f"the model in {folder} is damaged: {one_line(error)}") from error
    last = f"blocks.{sizes.n_layers - 1}.W_Q"
    require(last in stored, f"the model in {folder} is damaged: it lacks {last}")
    model = blank(sizes, name)
    for key, weight in _weights(model).items():
        require(
            key in stored and stored[key].shape == weight.shape,
            f"the model in {folder} is damaged: it lacks {key} of shape {list(weight.shape)}",
        )
        weight.copy_(stored[key])
    return model


def _weights(model: TransformerBridge) -> dict[str, Tensor]:
    """Writable views, under names of our own, so that the format outlives the library's state-dict keys."""
    views = {"W_E": model.W_E, "W_pos": model.W_pos, "W_U": model.W_U, "b_U": model.b_U}
    for layer, block in enumerate(model.blocks):
        for name in ("W_Q", "W_K", "W_V", "W_O", "b_Q", "b_K", "b_V", "b_O"):
            views[f"blocks.{layer}.{name}"] = getattr(block.attn, name)
        if not model.cfg.attn_only:
            views |= {f"blocks.{layer}.{name}": view for name, view in mlp_weights(block).items()}
    return {name: view.detach() for name, view in views.items()}
