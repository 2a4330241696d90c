"""Reads the weights of a hand-built model that are not zero, by the named blocks of its residual stream.

Few of such a model's weights are not zero, so they are kept as a list of entries. Every matrix is taken with the
residual stream down its side: W_O and W_out are transposed.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Float32, Int32
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from circuits import torch_modes
from circuits.errors import CircuitsError, require
from circuits.handbuilt.planted_models import Planted
from circuits.results import Result, versions
from circuits.store import manifest, native_model, saved_models

_WHOLE_STREAM = "stream"  # The one block of a model whose blocks have no names.
_MAX_ENTRIES = 10_000_000  # 120 MB in memory, and about 300 MB as JSON.
_NODES_IN_REPR = 12
_BLOCKS_IN_REPR = 4  # For one matrix.
_ONLY_HAND_BUILT = "only a hand-built model's weights are drawn this way"
_FOR_OTHER_MODELS = "circuits.composition and circuits.ov_copying read the weights of any model"


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """The entries of one matrix [d_model, n_columns] that are not zero."""

    n_columns: int  # Without the columns of zeros that pad a narrow head to d_head, or a narrow MLP to d_mlp.
    rows: Int32[np.ndarray, "entry"]
    columns: Int32[np.ndarray, "entry"]
    values: Float32[np.ndarray, "entry"]


@dataclass(frozen=True, eq=False, repr=False)
class NonzeroWeights(Result):
    """The weights of a hand-built model's heads and MLPs that are not zero.

    Attributes:
        blocks: Each block's width by its name, in the order of the residual stream.
        matrices: By node, such as "L1H0" or "MLP0", and then by name, such as "W_Q" or "W_in".
        thresholds: For each MLP, the different values that its neurons subtract before the ReLU.
    """

    blocks: dict[str, int]
    matrices: dict[str, dict[str, SparseMatrix]]
    thresholds: dict[str, list[float]]
    provenance: dict[str, Any]

    _COLUMNS_IF_EMPTY = ("node", "matrix", "block", "entries", "min", "max")

    def _place_in_blocks(self, matrix: SparseMatrix) -> tuple[Int32[np.ndarray, "entry"], Int32[np.ndarray, "entry"]]:
        """Return the index of each entry's block, and the entry's row within that block."""
        starts = np.cumsum([0, *self.blocks.values()])
        block_indices = np.searchsorted(starts, matrix.rows, side="right") - 1
        return block_indices, matrix.rows - starts[block_indices]

    def _values_by_block(self, matrix: SparseMatrix) -> dict[str, Float32[np.ndarray, "entry"]]:
        block_indices, _ = self._place_in_blocks(matrix)
        names = list(self.blocks)
        return {names[index]: matrix.values[block_indices == index] for index in np.unique(block_indices)}

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for node, matrices in self.matrices.items():
            for name, matrix in matrices.items():
                for block, values in self._values_by_block(matrix).items():
                    extent = {"entries": len(values), "min": float(values.min()), "max": float(values.max())}
                    rows.append({"node": node, "matrix": name, "block": block, **extent})
        return rows

    def _summary(self) -> str:
        if not self.matrices:
            return f"All weights of the heads and MLPs of {self.provenance['model']} are zero."
        lines = [f"The blocks in which the weights of {self.provenance['model']} are not zero:"]
        for node, matrices in list(self.matrices.items())[:_NODES_IN_REPR]:
            parts = []
            for name, matrix in matrices.items():
                blocks = list(self._values_by_block(matrix))
                if len(blocks) > _BLOCKS_IN_REPR:
                    parts.append(f"{name} {len(blocks)} blocks")
                elif blocks:
                    parts.append(f"{name} {', '.join(blocks)}")
            lines.append(f"  {node:<7}{'; '.join(parts)}")
        if len(self.matrices) > _NODES_IN_REPR:
            lines.append(f"  and {len(self.matrices) - _NODES_IN_REPR:,} more")
        return "\n".join(lines)


@torch_modes.default_modes()
def weights(model: TransformerBridge | str | os.PathLike[str]) -> NonzeroWeights:
    """Read the weights of a hand-built model that are not zero, to draw them by the blocks of its residual stream.

    Args:
        model: A model from `build` or `planted`, or the folder to which `circuits.save` wrote it.

    Returns:
        A result whose `plot()` draws W_Q, W_K, W_V and W_O of each head, and W_in and W_out of each MLP. `to_frame()`
        has a row for each block that a matrix reads or writes. `blocks` has the blocks' widths.

    Caveats:
        W_Q is divided by the root of d_head, as TransformerLens divides the scores, so it shows the numbers of your
        `Match`. Heads whose weights are all zero are left out, and so are biases other than an MLP's thresholds. A
        model that was saved without its blocks' names has one block, "stream". A trained or disguised model is
        refused, since hardly any of its weights are zero.

    Example:
        >>> import circuits
        >>> circuits.handbuilt.weights(circuits.load("toy"))
        The blocks in which the weights of toy are not zero:
          L0H0   W_Q position; W_K position; W_V token; W_O previous
          L1H0   W_Q token; W_K position, previous; W_V token; W_O token
    """
    model = _hand_built_model(model)
    name = model.cfg.model_name
    matrices: dict[str, dict[str, SparseMatrix]] = {}
    thresholds = {}
    n_entries = 0
    for node, pair, biases in _matrix_pairs(model):
        n_entries += sum(int(np.count_nonzero(matrix)) for matrix in pair.values())
        require(
            n_entries <= _MAX_ENTRIES, f"more than {_MAX_ENTRIES:,} weights of {name} are not zero: too many to draw"
        )
        require(all(np.isfinite(matrix).all() for matrix in pair.values()), f"a weight of {node} is not finite")
        used_columns = np.flatnonzero(np.any([matrix.any(0) for matrix in pair.values()], axis=0))
        n_columns = int(used_columns.max(initial=-1)) + 1
        for matrix_name, matrix in pair.items():
            rows, columns = np.nonzero(matrix)
            sparse = SparseMatrix(n_columns, rows.astype(np.int32), columns.astype(np.int32), matrix[rows, columns])
            matrices.setdefault(node, {})[matrix_name] = sparse
        if biases is not None and n_columns:
            thresholds[node] = np.unique(0 - biases[used_columns]).tolist()  # A minus sign alone would give -0.0.
    blocks = native_model.residual_blocks(model) or {_WHOLE_STREAM: model.cfg.d_model}
    return NonzeroWeights(
        blocks={block: width for block, width in blocks.items() if width},
        matrices={
            node: named for node, named in matrices.items() if any(matrix.n_columns for matrix in named.values())
        },
        thresholds=thresholds,
        provenance={"model": name, "versions": versions()},
    )


def _hand_built_model(model: Any) -> TransformerBridge:
    """Return the model, loaded if it is a folder. One that was not built by hand is refused."""
    if isinstance(model, str | os.PathLike):
        folder = os.path.expanduser(model)
        if not manifest.holds_saved_model(folder):
            require(folder != "toy", 'the toy is built, not read: pass circuits.load("toy")')
            raise CircuitsError(f"{folder} is no folder that circuits.save wrote, and {_ONLY_HAND_BUILT}")
        model = saved_models.load_saved_model(Path(folder), folder)
    require(not isinstance(model, Planted), "this is a planted model with its ground truth: pass its .model")
    require(
        isinstance(model, torch.nn.Module),
        f"the model must be what build returns, or a folder, not a {type(model).__name__}",
    )
    require(native_model.is_native(model), f"{_ONLY_HAND_BUILT}; {_FOR_OTHER_MODELS}")
    if not native_model.residual_blocks(model):
        n_nonzero = sum(int(parameter.count_nonzero()) for parameter in model.parameters())
        require(
            2 * n_nonzero < sum(parameter.numel() for parameter in model.parameters()),
            f"{model.cfg.model_name} has no named blocks and few weights that are zero, as after training or a "
            f"disguise, so this figure would show nothing; {_FOR_OTHER_MODELS}",
        )
    return model


def _matrix_pairs(
    model: TransformerBridge,
) -> Iterator[tuple[str, dict[str, Float32[np.ndarray, "d_model column"]], Float32[np.ndarray, "column"] | None]]:
    """Yield a node's name, two of its matrices that share their columns, and for an MLP its neurons' biases."""
    score_scale = math.sqrt(model.cfg.d_head)
    for layer, views in enumerate(native_model.layer_weights(model)):
        for head in range(model.cfg.n_heads):
            W_Q, W_K, W_V, W_O = (views[name][head] for name in ("W_Q", "W_K", "W_V", "W_O"))
            yield f"L{layer}H{head}", {"W_Q": _as_array(W_Q.cpu().double() / score_scale), "W_K": _as_array(W_K)}, None
            yield f"L{layer}H{head}", {"W_V": _as_array(W_V), "W_O": _as_array(W_O.T)}, None
        if "W_in" in views:
            pair = {"W_in": _as_array(views["W_in"]), "W_out": _as_array(views["W_out"].T)}
            yield f"MLP{layer}", pair, _as_array(views["b_in"])


def _as_array(weight: Float[Tensor, "*shape"]) -> Float32[np.ndarray, "*shape"]:
    return weight.detach().cpu().float().numpy()
