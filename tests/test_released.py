"""Nothing that a release offered is lost."""

import re
from pathlib import Path

import pytest
import surface

import circuits

RELEASES = sorted((Path(__file__).parent / "released").glob("*.txt"))


def released(path=RELEASES[0]):
    """The default budget is None, which on a CPU still means 256."""
    return {re.sub(r"(memory[_-]mb to) 256", r"\1 None", line) for line in path.read_text().splitlines()}


def test_every_released_name_argument_flag_and_key_is_still_there():
    now = surface.surface()
    assert {path.stem: sorted(released(path) - now) for path in RELEASES} == {path.stem: [] for path in RELEASES}


@pytest.mark.parametrize(
    "changed, lost",
    [
        (lambda model, *, seed=0: None, "circuits.confirm takes n_sequences"),
        (lambda model, *, seed=1, n_sequences=16: None, "circuits.confirm defaults seed to 0"),
        (lambda model, task, *, seed=0, n_sequences=16: None, "circuits.confirm requires (model)"),
    ],
)
def test_a_loss_is_noticed(monkeypatch, changed, lost):
    assert lost in released() & set(surface.names())
    monkeypatch.setattr(circuits, "confirm", changed)
    assert lost not in set(surface.names())
