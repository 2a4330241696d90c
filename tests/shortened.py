"""Less of the work that takes long and that most tests do not look at. Each is a context manager and a decorator."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

from circuits.probe.discovery.search import Search
from circuits.probe.discovery.search_settings import SETTINGS
from circuits.probe.induction import role_tracing

SHORT_SETTINGS = replace(SETTINGS, scoring_steps=2, learning_steps=8, exact_runs=48)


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
def short_search():
    """A search takes each kind of step, but few of them and on few sequences: for tests of anything but how good a
    circuit is. This goes for `discover`, and for the searches inside `confirm`, `explain` and `audit`."""
    search = partial(Search, settings=SHORT_SETTINGS)
    with (
        patch.multiple("circuits.probe.discovery.discover", Search=search, SEQUENCES=12),
        patch("circuits.probe.explanation.explain.SEQUENCES", 16),
        patch("circuits.probe.explanation.read_positions._MOST_EXAMPLES", 24),
        patch("circuits.probe.auditing.stable.Search", search),
        patch.multiple(role_tracing, Search=search, _SEARCH_SEQUENCES=6, _PATCHING_SEQUENCES=8, _ROUTE_SEQUENCES=4),
        few_runs(),
    ):
        yield
