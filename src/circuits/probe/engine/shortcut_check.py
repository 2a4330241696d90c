"""Checks that the shortcuts of patched runs are exact on a model, before they are used.

The shortcuts skip the layers before a patch, and the positions that it cannot change or that the metric does not read.
They assume an ordinary causal transformer. Rather than trust the model's family, a few patches on a short prompt are
run both ways and compared.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.probe.engine.activation_patching import Patch
from circuits.probe.engine.driver import Driver
from circuits.probe.engine.paired_runs import PairedRuns, required_readings
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running import shortcuts
from circuits.probe.model.running.readout import LogitRequest, Readout
from circuits.probe.tasks.metrics import Metric
from circuits.probe.tasks.task import Task

_SHARED_TOKENS = 2  # The two sample prompts agree in their first tokens, so that there are positions to skip.


def shortcuts_allowed(adapter: Adapter) -> bool:
    """Whether runs on this model may take shortcuts. If not, the result's provenance will say why."""
    if adapter.has_user_hooks:
        reason = "the model carries hooks, which may read or edit anything"
    elif not shortcuts.can_skip_layers(adapter):
        reason = "a layer takes an earlier one's keys"
    elif not (capabilities.is_causal(adapter) and _shortcuts_match_whole_passes(adapter)):
        reason = "a check of the shortcuts did not give the model's own numbers"
    else:
        return True
    adapter.slow_paths.add(f"Every patched run was a whole pass: {reason}.")  # A note for the provenance.
    return False


def sample_pair(adapter: Adapter) -> Task:
    """One short pair of prompts for checks, on the model's device."""
    clean = capabilities.sample_tokens(adapter)
    corrupt = torch.cat([clean[:, :_SHARED_TOKENS], clean[:, _SHARED_TOKENS:].flip(1)], dim=1)
    return Task(clean, corrupt, positions=torch.tensor([-1]), answers=clean[:, :1]).subset([0], device=adapter.device)


@capabilities.once_per_model
@capabilities.false_if_the_model_raises
def _shortcuts_match_whole_passes(adapter: Adapter) -> bool:
    """Patches in the first, a middle and the last layer must give the same logits with the shortcuts as without."""
    position = min(_SHARED_TOKENS, adapter.n_ctx - 1)
    middle_head = adapter.heads[len(adapter.heads) // 2]
    patches = [Patch("resid", cells=((layer, position),)) for layer in {0, adapter.n_layers - 1}]
    patches.append(Patch("z", cells=(middle_head,)))

    def patched_logits(driver: Driver) -> Float[Tensor, "patch token"]:
        metric = Metric("sample logits", _logits_of_prompt_tokens, _logits_as_they_are)
        readings = required_readings(driver, patches)
        runs = PairedRuns(driver, sample_pair(adapter), metric, "clean", readings, score_source=False)
        return torch.cat([runs.patched([patch])[0].values for patch in patches]).nan_to_num(neginf=0)

    whole = patched_logits(Driver(adapter, shortcuts=False))
    shortened = patched_logits(Driver(adapter, shortcuts=True))
    return capabilities.outputs_agree(adapter, whole, shortened)


def _logits_of_prompt_tokens(batch: Task) -> LogitRequest:
    return LogitRequest(batch.positions, batch.clean[:, None])


def _logits_as_they_are(output: Readout, _batch: Task, _clean: Readout | None) -> Float[Tensor, "example token"]:
    return output.logits[:, 0]
