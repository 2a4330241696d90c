"""The shortcuts are tried before they are trusted."""

from collections.abc import Sequence

import torch

from circuits.probe.engine.interventions import Intervention
from circuits.probe.engine.part import Part, readings
from circuits.probe.engine.patches import Patch
from circuits.probe.model import shortcuts, trials
from circuits.probe.model.wiring import Wiring
from circuits.probe.tasks.metrics import Metric, Wanted
from circuits.probe.tasks.task import Task, subset

_SOME_LOGITS = Metric(
    "trial", lambda task: Wanted(task.positions, task.clean[:, None]), lambda read, _task, _: read.logits[:, 0]
)


def shortcuts_allowed(wiring: Wiring) -> bool:
    """Whether runs may leave out what cannot change or matter. If not, the result's provenance will say why."""
    if wiring.watched:
        reason = "the model carries hooks, which may read or edit anything"
    elif not shortcuts.possible(wiring):
        reason = "a layer takes an earlier one's keys"
    elif not (trials.causal(wiring) and _shortcuts_hold(wiring)):
        reason = "a trial of the shortcuts did not give the model's own numbers"
    else:
        return True
    wiring.slow_paths.add(f"Every patched run was a whole pass: {reason}.")
    return False


@trials.remembered
@trials.false_if_the_model_raises
def _shortcuts_hold(wiring: Wiring) -> bool:
    """Patches in the first, a middle and the last layer must give the same logits with the shortcuts as without."""
    patches = [Patch("resid", ((layer, min(2, wiring.n_ctx - 1)),)) for layer in {0, wiring.n_layers - 1}]
    patches.append(Patch("z", (wiring.heads[len(wiring.heads) // 2],)))

    def logits(fast: bool) -> torch.Tensor:
        part = sample_part(wiring, patches, fast)
        return torch.cat([part.patched([patch])[0].values for patch in patches]).nan_to_num(neginf=0)

    return trials.agree(wiring, logits(fast=False), logits(fast=True))


def sample_part(wiring: Wiring, interventions: Sequence[Intervention], fast: bool, score_source: bool = False) -> Part:
    """One short pair of prompts, ready for these interventions. Its metric is a few logits."""
    clean = trials.sample_tokens(wiring)
    corrupt = torch.cat([clean[:, :2], clean[:, 2:].flip(1)], dim=1)
    task = subset(
        Task(clean, corrupt, torch.tensor([-1]), clean[:, :1]), torch.arange(1), clean.shape[1], wiring.device
    )
    return Part(
        wiring, task, _SOME_LOGITS, "clean", readings(wiring, interventions, fast), fast, score_source=score_source
    )
