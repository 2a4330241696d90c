"""From a language model's name to a causally tested induction circuit.

The names here are the public ones. Each is imported on first use, so `import circuits` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from circuits import cost as cost
    from circuits import handbuilt as handbuilt
    from circuits import limits as limits
    from circuits.errors import CircuitsError as CircuitsError
    from circuits.errors import CircuitsWarning as CircuitsWarning
    from circuits.models import load as load
    from circuits.probe.attention.patterns import attention as attention
    from circuits.probe.attention.scores import HeadScores as HeadScores
    from circuits.probe.attention.scores import score_heads as score_heads
    from circuits.probe.induction.in_context import in_context_score as in_context_score
    from circuits.probe.induction.reach import reach as reach
    from circuits.probe.induction.verdict import Verdict as Verdict
    from circuits.probe.induction.verdict import confirm as confirm
    from circuits.probe.patching.patch import ablate as ablate
    from circuits.probe.patching.patch import logit_attribution as logit_attribution
    from circuits.probe.patching.patch import patch_heads as patch_heads
    from circuits.probe.patching.patch import patch_path as patch_path
    from circuits.probe.patching.patch import patch_senders as patch_senders
    from circuits.probe.tasks.sequences import induction_task as induction_task
    from circuits.probe.tasks.task import Task as Task
    from circuits.probe.weights import composition as composition
    from circuits.probe.weights import ov_copying as ov_copying
    from circuits.reporting.report import report as report
    from circuits.store.storage import save as save
    from circuits.studies.groundtruth import selftest as selftest
    from circuits.studies.survey import run_survey as run_survey
    from circuits.training.loop import train as train

_HOMES = {
    "errors": ("CircuitsError", "CircuitsWarning"),
    "models": ("load",),
    "store.storage": ("save",),
    "probe.attention.scores": ("HeadScores", "score_heads"),
    "probe.induction.verdict": ("Verdict", "confirm"),
    "probe.tasks.task": ("Task",),
    "probe.patching.patch": ("ablate", "logit_attribution", "patch_heads", "patch_path", "patch_senders"),
    "probe.weights": ("composition", "ov_copying"),
    "probe.attention.patterns": ("attention",),
    "probe.tasks.sequences": ("induction_task",),
    "probe.induction.in_context": ("in_context_score",),
    "probe.induction.reach": ("reach",),
    "studies.groundtruth": ("selftest",),
    "training.loop": ("train",),
    "studies.survey": ("run_survey",),
    "reporting.report": ("report",),
}
_PACKAGES = ("cost", "handbuilt", "limits")
__all__ = sorted([*_PACKAGES, *(name for names in _HOMES.values() for name in names)])


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"circuits.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"circuits.{home}"), name)
    raise AttributeError(f"module 'circuits' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
