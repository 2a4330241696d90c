"""The fixtures of all tests."""

import gc
import json
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import shortened
from analyses import ANALYSES
from comparisons import example_task
from families import CONFIGS, tiny, word_tokenizer
from hypothesis import settings
from reference import Reference

import circuits
from circuits import memory
from circuits.cli import main
from circuits.handbuilt import planted
from circuits.probe.model.bridge.adapter import Adapter

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Python's collector would go through all imported modules and shared models, again and again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(params=CONFIGS)
def family_name(request):
    return request.param


@cache
def built(family_name):
    model = tiny(family_name)
    return circuits.load(model), Reference(model)


@pytest.fixture
def bridge_and_reference(family_name):
    """Both are shared by all tests, which must leave them as they are."""
    return built(family_name)


@pytest.fixture
def family(bridge_and_reference):
    """A transformers model, and the bridge made from it."""
    bridge, reference = bridge_and_reference
    return reference.model, bridge


@pytest.fixture(scope="session")
def llama():
    return circuits.load(tiny("llama"))


@pytest.fixture(scope="session")
def toy():
    return circuits.load("toy")


@pytest.fixture(scope="session")
def toy_circuit(toy):
    return circuits.discover(toy)


@pytest.fixture(scope="session")
def toy_verdict(toy):
    return circuits.confirm(toy)


@pytest.fixture(scope="session")
def worded(tmp_path_factory):
    """A folder with a small model that has a tokenizer."""
    folder = tmp_path_factory.mktemp("any name")
    tiny("gpt2").save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def worded_model(worded):
    return circuits.load(worded)


@pytest.fixture
def loaded_once(toy, worded, worded_model, monkeypatch):
    """Commands get the shared `toy` and `worded_model`, unless they are told how to load them."""
    shared, load = {"toy": toy, str(worded): worded_model}, circuits.load

    def shared_or_loaded(model, **options):
        return shared[model] if model in shared and not any(options.values()) else load(model, **options)

    monkeypatch.setattr(circuits, "load", shared_or_loaded)


@pytest.fixture(scope="session")
def usual_result(worded_model):
    """What one of the `ANALYSES` gives on that model and on `task`, for tests that change how it is run."""
    return cache(lambda name: ANALYSES[name](worded_model, example_task()))


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    return circuits.train(tmp_path_factory.mktemp("run"), steps=500)


@pytest.fixture
def no_trials():
    with shortened.no_trials():
        yield


@pytest.fixture
def trials_once(name, request):
    """For a test of each of the `ANALYSES` by its `name`. The trials are the same in all, so only one makes them."""
    if name != "score_heads":
        request.getfixturevalue("no_trials")


@pytest.fixture
def few_examples():
    with shortened.few_examples():
        yield


@pytest.fixture
def few_runs():
    with shortened.few_runs():
        yield


@pytest.fixture
def short_search():
    with shortened.short_search():
        yield


@pytest.fixture
def short_selftest(monkeypatch):
    """The toy stands in for all planted and random models, and `explain` is taken to be right on the IOI model."""

    def toy_by_another_name(seed, wide):
        return replace(planted("toy"), name=f"random-{seed}")

    monkeypatch.setattr("circuits.studies.planted_selftest.PLANTED", ("toy",))
    monkeypatch.setattr("circuits.studies.planted_selftest.random_planted", toy_by_another_name)
    monkeypatch.setattr("circuits.studies.explanation_selftest.grade_ioi", lambda *_: {"explain": "right"})


@pytest.fixture(scope="session", autouse=True)
def quick_bridges():
    with shortened.quick_bridges():
        yield


@pytest.fixture(scope="session", autouse=True)
def no_container(tmp_path_factory):
    """Reading a container's limits takes longer than a tiny model's pass. `test_memory.py` brings its own."""
    with patch.object(memory, "_FILESYSTEM_ROOT", tmp_path_factory.mktemp("root")):
        yield


@pytest.fixture
def task():
    return example_task()


@pytest.fixture
def runs(monkeypatch):
    """The shape of every batch of tokens that is run."""
    shapes, run = [], Adapter.run

    def noted(self, tokens, *arguments, **options):
        shapes.append(tuple(tokens.shape))
        return run(self, tokens, *arguments, **options)

    monkeypatch.setattr(Adapter, "run", noted)
    return shapes


class Command:
    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *arguments):
        self.capsys.readouterr()
        return main([str(argument) for argument in arguments]), *self.capsys.readouterr()

    def text(self, *arguments):
        code, out, err = self.run(*arguments)
        assert code == 0, err
        return " ".join(out.split())

    def json(self, *arguments):
        code, out, err = self.run(*arguments, "--json")
        assert code == 0, err
        return json.loads(out, parse_constant=pytest.fail)

    def error(self, *arguments):
        code, out, err = self.run(*arguments)
        assert (code, out, len(err.splitlines())) == (2, "", 1), err
        return err


@pytest.fixture
def cli(capsys):
    return Command(capsys)
