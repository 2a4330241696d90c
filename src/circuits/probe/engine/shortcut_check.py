"""The shortcuts are tried before they are trusted."""

from collections.abc import Sequence

import torch

from circuits.probe.engine.activation_patching import Patch
from circuits.probe.engine.interventions import Intervention
from circuits.probe.engine.paired_runs import PairedRuns, readings
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running import shortcuts
from circuits.probe.tasks.metrics import LogitRequest, Metric
from circuits.probe.tasks.task import Task, subset

_SOME_LOGITS = Metric(
    "trial", lambda task: LogitRequest(task.positions, task.clean[:, None]), lambda read, _task, _: read.logits[:, 0]
)


def shortcuts_allowed(adapter: Adapter) -> bool:
    """Whether runs may leave out what cannot change or matter. If not, the result's provenance will say why."""
    if adapter.has_user_hooks:
        reason = "the model carries hooks, which may read or edit anything"
    elif not shortcuts.can_skip_layers(adapter):
        reason = "a layer takes an earlier one's keys"
    elif not (capabilities.is_causal(adapter) and _shortcuts_hold(adapter)):
        reason = "a trial of the shortcuts did not give the model's own numbers"
    else:
        return True
    adapter.slow_paths.add(f"Every patched run was a whole pass: {reason}.")
    return False


@capabilities.once_per_model
@capabilities.false_if_the_model_raises
def _shortcuts_hold(adapter: Adapter) -> bool:
    """Patches in the first, a middle and the last layer must give the same logits with the shortcuts as without."""
    patches = [Patch("resid", ((layer, min(2, adapter.n_ctx - 1)),)) for layer in {0, adapter.n_layers - 1}]
    patches.append(Patch("z", (adapter.heads[len(adapter.heads) // 2],)))

    def logits(fast: bool) -> torch.Tensor:
        part = sample_part(adapter, patches, fast)
        return torch.cat([part.patched([patch])[0].values for patch in patches]).nan_to_num(neginf=0)

    return capabilities.outputs_agree(adapter, logits(fast=False), logits(fast=True))


def sample_part(
    adapter: Adapter, interventions: Sequence[Intervention], fast: bool, score_source: bool = False
) -> PairedRuns:
    """One short pair of prompts, ready for these interventions. Its metric is a few logits."""
    clean = capabilities.sample_tokens(adapter)
    corrupt = torch.cat([clean[:, :2], clean[:, 2:].flip(1)], dim=1)
    task = subset(
        Task(clean, corrupt, torch.tensor([-1]), clean[:, :1]), torch.arange(1), clean.shape[1], adapter.device
    )
    return PairedRuns(
        adapter, task, _SOME_LOGITS, "clean", readings(adapter, interventions, fast), fast, score_source=score_source
    )
