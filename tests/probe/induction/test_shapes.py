"""Circuits that the direct argument cannot confirm, built by hand with the logits in the token's own block."""

from functools import cache

import numpy as np
import plain
import pytest

import circuits
from circuits.handbuilt import Copy, Head, Match, Mlp, rules
from circuits.handbuilt.planted_models import Design, PlantedNode, build_planted
from circuits.probe.discovery.search import Search
from circuits.probe.induction import check_runs, confirm, five_checks, role_tracing
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import Head as At
from circuits.probe.tasks.generated import repeated_sequences
from circuits.studies.random_selftest import reported_circuit

V = T = 64
BLOCKS = {"previous": V, "staging": V}
NOT_BOS = np.diag(np.arange(V) > 0) * 1.0


def feeder(target="previous"):
    return PlantedNode(rules.previous_token(T, target), None, "previous_token_heads")


def finder(*more, score=20.0, copies=Copy("token", "token", 20.0)):  # noqa: B008
    return PlantedNode(
        Head([Match("token", "previous", score, not_at_start=True), *more], copies), None, "induction_heads"
    )


def relay(source, target, gain=1.0, mlp=False):
    copy = Copy(source, target, gain)
    return PlantedNode(Mlp(copy) if mlp else rules.offset(T, 0, copy), None, "relays")


def sharing(count):
    owner = np.concatenate([[-1], np.arange(V - 1) % count])
    rests = (Match("token", "position", 60.0 * np.outer(owner != own, np.arange(T) == 0)) for own in range(count))
    return [finder(rest, copies=Copy("token", "token", 20 * NOT_BOS)) for rest in rests]


def sharing_without_rest(count):
    tables = (20.0 * np.diag(np.arange(V) % count == own) for own in range(count))
    return [finder(score=table) for table in tables]


def faint_feeders(count):
    """Each gives the previous token about a sixth of its attention, and rests on the BOS."""
    table = 18.5 * np.eye(T, k=-1) + 20.0 * (np.arange(T) == 0)
    head = Head([Match("position", "position", table)], Copy("token", "previous", 5.5 / count * NOT_BOS))
    return [PlantedNode(head, None, "previous_token_heads")] * count


DECOYS = [PlantedNode(rules.previous_token(T, "unread"), None), PlantedNode(rules.duplicate_token(T), None)]
DUPLICATE = PlantedNode(rules.duplicate_token(T, Copy("position", "earlier_position")), None, "duplicate_token_heads")
BY_QUERY = PlantedNode(rules.one_past_earlier(T), None, "induction_heads")
STAGED = finder(copies=Copy("token", "staging"))
TWO_BACK = PlantedNode(rules.offset(T, 2, Copy("token", "two_back")), None, "positional_heads")
STRICT = finder(Match("previous", "two_back", 20.0), Match("position", "position", 50.0 * (np.indices((T, T))[1] == 0)))
SHAPES = {
    "a head before the keys": [[feeder("staging"), *DECOYS], [relay("staging", "previous")], [finder()]],
    "an MLP before the keys": [[feeder("staging"), *DECOYS, relay("staging", "previous", mlp=True)], [finder()]],
    "a head before the logits": [[feeder(), *DECOYS], [STAGED], [relay("staging", "token", 20.0)]],
    "an MLP before the logits": [[feeder()], [STAGED, relay("staging", "token", 20.0, mlp=True)]],
    "two relays that back each other up": [[feeder("staging")], [relay("staging", "previous")] * 2, [finder()]],
    "a relay beside the direct path": [[feeder(), relay("previous", "previous", mlp=True)], [finder(score=10.0)]],
    "both routes": [[feeder(), DUPLICATE], [finder(), BY_QUERY]],
    "both routes, one with two heads": [[feeder(), DUPLICATE], [finder(), finder(), BY_QUERY]],
    "ten heads share the vocabulary": [[feeder()], sharing(10)],
    "twelve that attend evenly to other tokens": [[feeder()], sharing_without_rest(12)],
    "faint heads": [[feeder(), *DECOYS], [finder(score=1.2, copies=Copy("token", "token", 50 * NOT_BOS))] * 6],
    "one head finds the place, and another the token": [
        [feeder()],
        [finder(copies=Copy("position", "staging"))],
        [
            PlantedNode(
                Head([Match("staging", "position", 20.0)], Copy("token", "token", 20.0)), None, "induction_heads"
            )
        ],
    ],
    "faint feeders": [faint_feeders(4), [finder()]],
    "two tokens must match": [[feeder(), TWO_BACK], [STRICT]],
    "two tokens must match, one by an MLP": [
        [feeder("staging"), TWO_BACK, relay("staging", "previous", mlp=True)],
        [STRICT],
    ],
}


def grow(name, disguise=None):
    blocks = BLOCKS | {"unread": V} | ({"earlier_position": T} if "both" in name else {})
    blocks |= {"two_back": V} if "two tokens" in name else {}
    design = Design(name, blocks, SHAPES[name], "both" if "both" in name else "key")
    return build_planted(name, design, None if disguise is None else np.random.default_rng(disguise))


@cache
def confirmed(name, disguise):
    return circuits.confirm(grow(name, disguise).model)


@pytest.mark.parametrize(
    ("name", "disguise"),
    [*((name, None) for name in list(SHAPES)[:8]), *(pytest.param(name, 0, marks=pytest.mark.slow) for name in SHAPES)],
)
def test_it_is_confirmed_with_exactly_its_nodes(name, disguise):
    plant, verdict = grow(name, disguise), confirmed(name, disguise)
    assert reported_circuit(verdict, plant) == plant.circuit
    assert [check.status for check in verdict.checks] == ["pass"] * 5
    assert all(node in verdict.summary for node in verdict.relays) and verdict.plot().data
    if name == "faint heads":
        assert not verdict.scores.heads("induction")


@pytest.mark.parametrize(
    "name, queries",
    [
        ("an MLP before the keys", []),
        ("two tokens must match", [("L0H0", ())]),
        ("two tokens must match, one by an MLP", [("L0H0", ("MLP0",))]),
    ],
)
def test_a_feeder_has_an_edge_to_the_queries_only_if_they_read_it(name, queries):
    verdict = confirmed(name, None)
    assert [(edge.sender, edge.through) for edge in verdict.edges if edge.into == "query"] == queries
    (line,) = (trace.hovertext for trace in verdict.plot().data if trace.hovertext.startswith("L0H0 to"))
    assert float(line.split("<br>")[1].split()[0]) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("team, route, relays", [([BY_QUERY], "both", ()), ([], "key", ("L0H1",))])
def test_a_wide_circuit_names_only_routes_that_carry_something(team, route, relays, monkeypatch):
    """The search returns every edge, as it nearly does in a real model."""
    blocks = BLOCKS | {"earlier_position": T}
    model = build_planted("", Design("", blocks, [[feeder(), DUPLICATE], [finder(), *team]]), None).model

    def everything(search):
        search.circuit, search.is_found, search.is_minimal = search.graph.everything(), True, True

    monkeypatch.setattr(Search, "find_circuit", everything)
    monkeypatch.setattr(Search, "find_backups", lambda _: None)
    verdict = circuits.confirm(model)
    assert (verdict.verdict, verdict.route, verdict.relays) == ("confirmed", route, relays)


def test_the_paths_through_relays_are_those_of_plain_hooks():
    """The relay is the feeder's only way to the keys, so cutting that path is resampling the feeder."""
    model = grow("a head before the keys").model
    with open_model(model) as adapter:
        probes = repeated_sequences.draw_repeated(
            Vocabulary(adapter), repeated_sequences.random_generator(0, "test"), 16
        )
    task = probes.task(probes.donor)
    expected = plain.effect(model, task, task.clean, plain.resampling(model, task.corrupt, [(0, 0)])).mean()
    verdict = confirmed("a head before the keys", None)
    assert verdict.checks[3].measurements["nats_lost_into_keys"].value == pytest.approx(-expected, rel=1e-3)
    assert [(edge.sender, edge.receiver, edge.through) for edge in verdict.edges] == [
        ("L0H0", "L2H0", ("L1H0",)),
        ("L2H0", "output", ()),
    ]


@pytest.mark.parametrize("gain", [20.0, -20.0])
def test_copying_through_a_relay_is_its_gain_and_fails_if_that_is_negative(gain):
    model = build_planted("", Design("", BLOCKS, [[feeder()], [STAGED], [relay("staging", "token", gain)]]), None).model
    with open_model(model) as adapter:
        probes = repeated_sequences.draw_repeated(Vocabulary(adapter), np.random.default_rng(0), 8)
        check = five_checks.check_copying(adapter, probes, (At(1, 0),), (), (At(2, 0),))
    # Without the repeat, the head spreads over tokens that are not the answer, and nearly all have an average logit.
    assert check.value == pytest.approx(gain, rel=0.01) and check.status == ("pass" if gain > 0 else "fail")


def test_composition_fails_through_a_node_that_is_no_relay():
    with open_model(grow("a head before the keys").model) as adapter:
        probes, senders, heads = (
            repeated_sequences.draw_repeated(Vocabulary(adapter), np.random.default_rng(0), 8),
            (At(0, 0),),
            (At(2, 0),),
        )
        found = [
            five_checks.check_composition(
                "k",
                senders,
                check_runs.resample(
                    adapter, probes, heads, check_runs.path_cuts(adapter, senders, heads, "k", (node,))
                ),
            )
            for node in (At(1, 0), At(1, 1))
        ]
    assert [check.status for check in found] == ["pass", "fail"]


def test_a_large_model_is_searched_only_after_a_failure(toy, monkeypatch, short_search):
    monkeypatch.setattr(confirm, "_ALWAYS_SEARCHED_WEIGHTS", 1)
    plant = grow("an MLP before the keys")
    assert reported_circuit(circuits.confirm(plant.model), plant) == plant.circuit
    monkeypatch.setattr(role_tracing, "find_roles", lambda *_: pytest.fail("it searched"))
    assert circuits.confirm(toy).verdict == "confirmed"
