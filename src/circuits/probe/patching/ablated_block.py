"""Ablations that stay in place while the caller runs the model."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuits import memory
from circuits.errors import require, require_choice
from circuits.probe.engine.mean_activations import Means
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge import persistent_hooks
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site, output_site
from circuits.probe.model.loading import wrap_hf_model
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running import memory_estimates
from circuits.probe.model.running.access import open_model
from circuits.probe.nodes import AnyNode, Head, HeadLike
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
        with open_model(model) as adapter:
            ablation = _ablation(adapter, adapter.parse_nodes(heads), method, reference)
            stack.callback(ablation.end)
            if model is adapter.bridge:
                ablation.hook_bridge(model)
            else:
                ablation.hook_transformers_model(wrap_hf_model.unwrapped(model), adapter.bridge)
        yield model


def _ablation(
    adapter: Adapter, nodes: tuple[AnyNode, ...], method: str, reference: texts.Whole | Task | None
) -> persistent_hooks.Ablation:
    masks: dict[Site, Tensor] = {}
    for node in nodes:
        name, layer = site = output_site(node)
        point = adapter.layers[layer].layouts[name]
        mask = masks.setdefault(site, torch.zeros(max(1, point.count) * point.width, dtype=torch.bool))
        mask.view(-1, point.width)[node.head if isinstance(node, Head) else 0] = True
    if reference is None:
        fills = dict.fromkeys(masks, torch.zeros(()))
    else:
        if isinstance(reference, Task):
            require_usable(reference, adapter)
        else:
            reference = _as_task(adapter, reference)
        fills = {site: mean.flatten() for site, mean in _means(adapter, reference, set(masks)).items()}
    return persistent_hooks.Ablation(nodes, method, masks, fills)


def _as_task(adapter: Adapter, text: texts.Whole) -> Task:
    passages = Vocabulary(adapter).passages(texts.whole(text), min(_PASSAGE, adapter.n_ctx))
    tokens = pad_sequence([torch.tensor(passage) for passage in passages], batch_first=True)
    task = Task(tokens, tokens, torch.tensor([[len(passage) - 1] for passage in passages]), tokens[:, :1])
    return amended(task, _padded_here=True)


@memory.retried_in_smaller_batches
def _means(adapter: Adapter, reference: Task, sites: set[Site]) -> Activations:
    means = Means(adapter, reference, "corrupt", [("mean", site) for site in sites], memory_estimates.budget(adapter))
    return means.records(reference)["mean"]
