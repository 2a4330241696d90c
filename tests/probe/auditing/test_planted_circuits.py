"""The audit on planted models: the true circuit passes, and each check catches its kind of faulty one."""

import pytest
from planted_audits import FAULTS, ioi_subject, random_subject, statuses

import circuits
from circuits.handbuilt import Copy, build, planted, rules

TWO_ROUTES, SHARING = 5, 16  # Seeds of random models.


def test_the_hand_built_ioi_circuit_passes_every_check():
    ioi = ioi_subject(0)
    audit = ioi.audit(ioi.nodes, seeds=2)
    assert statuses(audit) == dict.fromkeys(FAULTS, "pass") and list(statuses(audit)) == list(FAULTS)
    assert all(check.rule and check.low <= check.value <= check.high for check in audit.checks)
    assert [(row["node"], row["needed"], row["frequency"]) for row in audit.nodes] == [(n, True, 1) for n in ioi.nodes]
    frequencies = {(row["sender"], row["receiver"], row["into"]): row["frequency"] for row in audit.edges}
    duplicate_token, inhibition, mover = ioi.nodes
    assert frequencies[inhibition, mover, "q"] == 1 and frequencies[duplicate_token, "logits", "in"] == 0


@pytest.mark.parametrize("check", FAULTS)
def test_each_check_catches_its_faulty_circuit(check, few_examples):
    seed = {"consistent": SHARING, "complete": TWO_ROUTES}.get(check)
    assert FAULTS[check](ioi_subject(1) if seed is None else random_subject(seed))


def test_of_two_routes_each_node_is_needed_once_the_other_route_is_out(few_examples):
    subject = random_subject(TWO_ROUTES)
    audit = subject.audit(subject.nodes + subject.decoys())
    for row in audit.nodes:
        assert abs(row["loss_alone"]) < 0.05 and row["needed"] == (row["node"] in subject.nodes)
        assert set(row["without"]) <= set(subject.nodes) and (row["loss"] > 0.9) == bool(row["without"])
    assert sum(bool(row["without"]) for row in audit.nodes) >= 2


def model_with(*second_layer):
    layers = [[rules.previous_token(32)] + [rules.sink(32)] * (len(second_layer) - 1), list(second_layer)]
    return build(dict.fromkeys(("token", "position", "previous"), 32), layers)


def test_three_equal_heads_are_all_needed_and_two_of_them_are_not_complete(few_examples):
    model = model_with(*[rules.induction()] * 3)
    whole = circuits.audit(model, circuit=["L0H0", "L1H0", "L1H1", "L1H2"], seeds=0)
    assert [row["without"] for row in whole.nodes] == [(), ("L1H1", "L1H2"), ("L1H0", "L1H2"), ("L1H0", "L1H1")]
    assert statuses(whole)["minimal"] == statuses(whole)["complete"] == "pass"
    # Knocking out the whole circuit shows nothing, since the third head needs the same feeder.
    two = circuits.audit(model, circuit=["L0H0", "L1H0", "L1H1"], seeds=0)
    assert statuses(two)["complete"] == "fail" and two.knockouts[0]["nodes"] == ("L1H0", "L1H1")


def test_a_circuit_that_does_nothing_is_not_complete(toy):
    audit = circuits.audit(toy, circuits.induction_task(toy), ["L1H0"], seeds=0)
    assert statuses(audit)["complete"] == "fail" and audit.knockouts[0]["part"] == "nothing"


def test_a_head_that_is_right_by_chance_does_not_stand_in():
    """It copies from a fixed distance, which is the right one in a few sequences."""
    model = model_with(rules.induction(), rules.offset(32, 12, Copy("token", "token")))
    task = circuits.induction_task(model, n_sequences=96)
    assert circuits.faithfulness(model, task, ["L1H1"]).conditions["circuit"]["faithfulness_low"] > 0.01
    audit = circuits.audit(model, task, ["L0H0", "L1H0", "L1H1"], seeds=0)
    assert [row["needed"] for row in audit.nodes] == [True, True, False]


def test_a_suppressor_is_needed_with_a_negative_loss_and_no_search_has_to_find_it():
    model = planted("negative").model
    task = circuits.induction_task(model, n_sequences=16)
    audit = circuits.audit(model, task, ["L0H0", "L1H0", "L1H1"], seeds=1)
    assert audit.nodes[2]["needed"] and audit.nodes[2]["loss"] < -0.1 and audit.nodes[2]["frequency"] == 0
    assert "fail" not in statuses(audit).values()
    without_it = circuits.audit(model, task, ["L0H0", "L1H0"], seeds=0)
    assert min(row["model"] for row in without_it.knockouts) < -0.2 and statuses(without_it)["complete"] == "pass"


def test_a_search_that_rests_on_a_few_examples_is_not_stable():
    """Each head serves a few tokens, and a resample of six examples lacks some of them."""
    subject = random_subject(SHARING)
    task = circuits.induction_task(subject.model, n_sequences=6)
    task = circuits.Task(task.clean, task.corrupt, task.positions[:, -1:], task.answers[:, -1:])
    audit = circuits.audit(subject.model, task, seeds=3)
    assert 0 < min(row["frequency"] for row in audit.nodes) < 1


def test_a_circuit_that_others_of_its_shape_equal_is_not_specific(few_examples):
    layers = [[rules.previous_token(32)] * 2, [rules.induction()] * 2]
    model = build(dict.fromkeys(("token", "position", "previous"), 32), layers)
    specific = circuits.audit(model, circuit=["L0H0", "L1H0"], seeds=0).checks[4]
    assert specific.status == "fail" and specific.measurements["random"].value > 0.9


def test_without_other_heads_specific_is_not_judged(toy, few_examples):
    audit = circuits.audit(toy, circuits.induction_task(toy, n_sequences=32), ["L0H0", "L1H0"], seeds=0)
    assert statuses(audit) == dict.fromkeys(FAULTS, "pass") | dict.fromkeys(("specific", "stable"), "not_applicable")
    subject = random_subject(TWO_ROUTES)  # Here a random circuit has half of the circuit's heads, and often a route.
    assert statuses(subject.audit(subject.nodes))["specific"] == "not_applicable"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [3, 6, 18, 19, 22])
def test_random_models(seed):
    subject = random_subject(seed)
    assert set(statuses(subject.audit(subject.nodes, seeds=3)).values()) == {"pass"}
    assert all(catches(subject) in (True, None) for catches in FAULTS.values())
