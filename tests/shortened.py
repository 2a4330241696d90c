"""Less of the work that takes long and that most tests do not look at. Each is a context manager and a decorator."""

import inspect
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

from accelerate.utils import has_offloaded_params

from circuits.probe.discovery.search import Search
from circuits.probe.discovery.search_settings import SETTINGS
from circuits.probe.induction import role_tracing

SHORT_SETTINGS = replace(SETTINGS, scoring_steps=2, learning_steps=8, exact_runs=48)


@contextmanager
def quick_bridges():
    """TransformerLens looks for hook points among all attributes of all modules, which is half of the time that a tiny
    model takes to load, and asks at each call of a module whether it is offloaded. Here it gets the same answers
    sooner."""

    @cache
    def other_than_methods(module_class):
        return [name for name in dir(module_class) if not inspect.isfunction(getattr(module_class, name, None))]

    def attributes(module):
        submodules = (name for name in module._modules if not name[0].isdigit())  # As in torch's `Module.__dir__`.
        return sorted({*other_than_methods(type(module)), *vars(module), *submodules})

    def is_offloaded(module):
        may_have_hook = "_hf_hook" in vars(module) or "_original_component" in module._modules
        return may_have_hook and has_offloaded_params(module)

    with (
        patch("transformer_lens.model_bridge.transformer_bridge.dir", attributes, create=True),
        patch("transformer_lens.model_bridge.generalized_components.base.has_offloaded_params", is_offloaded),
    ):
        yield


@contextmanager
def no_trials():
    """Leaves out the trials of which ids a model knows. They are slow on random weights, where they change nothing."""
    with patch("circuits.probe.engine.known_tokens._choose", lambda _vocabulary, start, **_: start):
        yield


@contextmanager
def few_runs():
    """A small model gets no more exact runs than a real one."""
    with patch("circuits.probe.discovery.search_settings._WEIGHTS_FOR_A_RUN", 1):
        yield


@contextmanager
def few_examples():
    """`explain` and `audit` draw and read fewer examples."""
    with (
        patch("circuits.probe.explanation.explain.SEQUENCES", 16),
        patch("circuits.probe.explanation.read_positions._MOST_EXAMPLES", 24),
        patch("circuits.probe.auditing.audit.SEQUENCES", 32),
    ):
        yield


@contextmanager
def short_search():
    """A search takes each kind of step, but few of them and on few sequences: for tests of anything but how good a
    circuit is. This goes for `discover`, and for the searches inside `confirm`, `explain` and `audit`."""
    search = partial(Search, settings=SHORT_SETTINGS)
    with (
        patch.multiple("circuits.probe.discovery.discover", Search=search, SEQUENCES=12),
        patch("circuits.probe.auditing.stable.Search", search),
        patch.multiple(role_tracing, Search=search, _SEARCH_SEQUENCES=6, _PATCHING_SEQUENCES=8, _ROUTE_SEQUENCES=4),
        few_runs(),
        few_examples(),
    ):
        yield
