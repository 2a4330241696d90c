"""Ablations that stay in place while the caller runs the model."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuits import memory
from circuits.errors import require, require_choice
from circuits.probe.engine.means import Means
from circuits.probe.heads import AnyNode, Head, HeadLike
from circuits.probe.model import adopting, footprint, lasting
from circuits.probe.model.access import opened
from circuits.probe.model.loading import ModelLike
from circuits.probe.model.vocabulary import Vocabulary
from circuits.probe.model.wiring import Record, Site, Wiring, output_of
from circuits.probe.tasks.files import texts
from circuits.probe.tasks.task import Task, amended, require_usable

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

    Analyses inside the block study the ablated model, and their provenance says so. Copies that are made inside it
    are ablated until it ends.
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
            ablation = _ablation(wiring, wiring.nodes(heads), method, reference)
            stack.callback(ablation.end)
            if model is wiring.bridge:
                ablation.hook_bridge(model)
            else:
                ablation.hook_transformers_model(adopting.unwrapped(model), wiring.bridge)
        yield model


def _ablation(
    wiring: Wiring, nodes: tuple[AnyNode, ...], method: str, reference: texts.Whole | Task | None
) -> lasting.Ablation:
    masks: dict[Site, Tensor] = {}
    for node in nodes:
        name, layer = site = output_of(node)
        point = wiring.layers[layer].points[name]
        mask = masks.setdefault(site, torch.zeros(max(1, point.count) * point.width, dtype=torch.bool))
        mask.view(-1, point.width)[node.head if isinstance(node, Head) else 0] = True
    if reference is None:
        fills = dict.fromkeys(masks, torch.zeros(()))
    else:
        if isinstance(reference, Task):
            require_usable(reference, wiring)
        else:
            reference = _as_task(wiring, reference)
        fills = {site: mean.flatten() for site, mean in _means(wiring, reference, set(masks)).items()}
    return lasting.Ablation(nodes, method, masks, fills)


def _as_task(wiring: Wiring, text: texts.Whole) -> Task:
    passages = Vocabulary(wiring).passages(texts.whole(text), min(_PASSAGE, wiring.n_ctx))
    tokens = pad_sequence([torch.tensor(passage) for passage in passages], batch_first=True)
    task = Task(tokens, tokens, torch.tensor([[len(passage) - 1] for passage in passages]), tokens[:, :1])
    return amended(task, _padded_here=True)


@memory.retried_in_smaller_batches
def _means(wiring: Wiring, reference: Task, sites: set[Site]) -> Record:
    means = Means(wiring, reference, "corrupt", [("mean", site) for site in sites], footprint.budget(wiring))
    return means.records(reference)["mean"]
