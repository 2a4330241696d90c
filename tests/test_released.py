"""Nothing that the user docs of a release show is lost. `surface.py` explains the lists in `released/`."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import surface

import circuits
from circuits import cli
from circuits.limits import timing
from circuits.plots import check_plots

# The tiny model has random weights.
pytestmark = [
    pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning"),
    pytest.mark.usefixtures("no_trials", "short_search"),
]

SECTIONS = [
    section
    for path in sorted((Path(__file__).parent / "released").glob("*.txt"))
    for section in surface.read_sections(path.read_text())
]


@pytest.fixture(scope="module")
def example_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    surface.write_example_files(folder)
    return folder


@pytest.fixture(scope="module")
def inputs(example_folder):
    return surface.example_inputs(example_folder)


@pytest.fixture(autouse=True)
def in_a_copy_of_the_example_folder(example_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_folder, tmp_path / "work"))


def released_section(start):
    return next(section for section in SECTIONS if section.heading.startswith(start))


def what_is_lost(section, inputs):
    return [loss.split(" of: ")[0] for loss in surface.find_losses(section, inputs)]


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.heading)
def test_what_was_released_still_holds(section, inputs, short_selftest, monkeypatch):
    monkeypatch.setattr(timing.time_attention, "__defaults__", ((16, 32),))
    assert surface.find_losses(section, inputs) == []


@pytest.mark.parametrize(
    "changed, lost",
    [
        (None, "discover"),
        (lambda model, task=None, edges=None, seed=0, *, metric=None: None, "memory_mb"),
        (lambda model, task=None, edges=None, *, seed=0, metric=None, memory_mb=None: None, "the position of seed"),
        (lambda model, task, edges=None, seed=0, *, metric=None, memory_mb=None: None, "calling without task"),
        (lambda model, task=0, edges=0, seed=0, *, metric=0, memory_mb=0, budget: None, "calling without budget"),
    ],
)
def test_a_lost_function_or_argument_is_noticed(changed, lost):
    package = SimpleNamespace(**{name: getattr(circuits, name) for name in circuits.__all__ if name != "discover"})
    if changed is not None:
        package.discover = changed
    assert what_is_lost(released_section(">>> circuits"), {"circuits": package}) == [lost]


def test_a_changed_default_is_noticed(inputs, monkeypatch):
    monkeypatch.setattr(circuits, "confirm", lambda model, *, seed=0, n_sequences=8, search=True: None)
    assert what_is_lost(released_section(">>> circuits"), inputs) == ["the default of n_sequences"]


def test_a_lost_attribute_is_noticed(inputs, monkeypatch):
    monkeypatch.delattr(circuits.HeadScores, "heads")
    section = released_section(">>> circuits.score_heads(toy)")
    without_figures = replace(section, claims=[claim for claim in section.claims if not claim.startswith("draws")])
    assert what_is_lost(without_figures, inputs) == ["heads"]


def test_a_lost_figure_and_another_default_figure_are_noticed(inputs, monkeypatch):
    figures = check_plots.verdict_figures

    def reversed_without_accuracy(verdict):
        return {kind: make for kind, make in reversed(figures(verdict).items()) if kind != "accuracy"}

    monkeypatch.setattr(check_plots, "verdict_figures", reversed_without_accuracy)
    assert what_is_lost(released_section(">>> circuits.report("), inputs) == ["accuracy, circuit as the default"]


def test_a_lost_json_key_of_a_row_is_noticed(inputs, monkeypatch):
    profiles = circuits.profile_heads(inputs["toy"], "L1H0", n_sequences=4)
    content = profiles.to_dict()
    del content["heads"][0]["prefers"]
    monkeypatch.setattr(type(profiles), "to_dict", lambda self: content)
    assert what_is_lost(released_section("$ circuits profile"), inputs) == ["prefers"]


def test_a_lost_flag_is_noticed(inputs, monkeypatch):
    command = next(command for command in cli.app.registered_commands if command.callback.__name__ == "toy")
    toy = command.callback

    def without_flags(json: bool = False):
        toy(as_json=json)

    monkeypatch.setattr(command, "name", "toy")
    monkeypatch.setattr(command, "callback", without_flags)
    assert what_is_lost(released_section("$ circuits toy"), inputs) == ["--no-bos, --replacement, --order, --plot"]


def test_a_lost_command_is_noticed(inputs, monkeypatch):
    others = [command for command in cli.app.registered_commands if command.callback.__name__ != "compare"]
    monkeypatch.setattr(cli.app, "registered_commands", others)
    with pytest.raises(AssertionError, match="status 2"):
        surface.find_losses(released_section("$ circuits compare"), inputs)


def test_a_misspelt_claim_does_not_pass():
    with pytest.raises(ValueError, match="no claim"):
        surface.find_losses(surface.Section(">>> 1", ["hass real"]), {})
