"""Ablations that stay in place while the caller runs the model."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuits.errors import require, require_choice
from circuits.probe.engine.means import Means
from circuits.probe.heads import Head, HeadLike
from circuits.probe.model import footprint, lasting
from circuits.probe.model.access import opened
from circuits.probe.model.loading import ModelLike
from circuits.probe.model.vocabulary import Vocabulary
from circuits.probe.model.wiring import Wiring, output_of
from circuits.probe.tasks import texts
from circuits.probe.tasks.task import Task, require_fit

Model = TypeVar("Model", bound=ModelLike)
_PASSAGE = 1024


@contextmanager
def ablated(
    model: Model,
    heads: HeadLike | Iterable[HeadLike],
    method: str = "zero",
    *,
    reference: texts.Whole | Task | None = None,
) -> Iterator[Model]:
    """Inside the block, these heads, MLPs or the embedding give zero, or their "mean" on `reference`, in every pass
    of this model: your own, `generate` with its cache, and other threads'. A task's mean is over its corrupt prompts.
    """
    require_choice("method", method, ("zero", "mean"))
    require(
        isinstance(model, torch.nn.Module), "a name is loaded anew by every call: ablate what circuits.load returns"
    )
    require(
        (reference is None) == (method == "zero"),
        'the method "mean" takes a text or a task as reference, and "zero" none',
    )
    with ExitStack() as stack:
        with opened(model) as wiring:
            nodes = wiring.nodes(heads)
            sites = {output_of(node) for node in nodes}
            means = {} if reference is None else _means(wiring, reference, sites)
            for site in sites:
                point = wiring.layers[site[1]].points[site[0]]
                mask = torch.zeros(max(1, point.count), point.width, dtype=torch.bool)
                for node in (node for node in nodes if output_of(node) == site):
                    mask[node.head if isinstance(node, Head) else 0] = True
                fill = means[site].flatten() if means else torch.zeros(())
                stack.enter_context(lasting.hooked(model, wiring, site, partial(_replace, mask.flatten(), fill)))
        yield model


def _replace(mask: Tensor, fill: Tensor, value: Tensor) -> Tensor:
    return value.where(~mask.to(value.device), fill.to(value))


def _means(wiring: Wiring, reference: texts.Whole | Task, sites: set[tuple[str, int]]) -> dict[tuple[str, int], Tensor]:
    if not isinstance(reference, Task):
        passages = Vocabulary(wiring).passages(texts.whole(reference), min(_PASSAGE, wiring.n_ctx))
        tokens = pad_sequence([torch.tensor(passage) for passage in passages], batch_first=True)
        reference = Task(tokens, tokens, torch.tensor([[len(passage) - 1] for passage in passages]), tokens[:, :1])
    require_fit(reference, wiring)
    means = Means(wiring, reference, "corrupt", [("mean", site) for site in sites], footprint.budget(wiring))
    return means.records(reference)["mean"]
