import gc
import json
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
from circuits.probe.model.bridge.adapter import Adapter

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In parallel runs, tests that share a slow fixture stay in one process. Downloads and browsers are `slow`."""
    for item in items:
        if item.get_closest_marker("pretrained") or "browser" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        for name in {"trained", "gpt2", "selftest", "browser"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(name))


def pytest_collection_finish():
    """Python's collector would go through all that torch and transformers have imported, again and again."""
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
def few_runs():
    with shortened.few_runs():
        yield


@pytest.fixture
def short_search():
    with shortened.short_search():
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
