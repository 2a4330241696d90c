"""The driver records what TransformerLens's own cache holds, in any batches and under interventions."""

import plain
import pytest
import torch
from numpy.testing import assert_allclose

from circuits.probe.engine.activation_patching import ablation
from circuits.probe.engine.driver import Driver
from circuits.probe.engine.interventions import RunContext
from circuits.probe.engine.paired_runs import PairedRuns, required_readings
from circuits.probe.engine.path_patching import path_patch
from circuits.probe.model.running import kv_cache_chunks, memory_estimates
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import Head
from circuits.probe.tasks.metrics import METRICS

SITES = [("z", 1), ("resid", 2)]


@pytest.mark.parametrize("budget, n_batches", [(1, 3), (10**9, 1)])
def test_recording_gives_the_caches_activations_in_any_batches(llama, task, monkeypatch, budget, n_batches):
    monkeypatch.setattr(memory_estimates, "CPU_BUDGET", budget)
    expected = {site: plain.activation(llama, task.corrupt, plain.name(*site)) for site in SITES}
    seen = []
    with open_model(llama) as adapter:
        for indices, batch, activations in Driver(adapter).record(task, "corrupt", SITES):
            seen.append(indices.tolist())
            for site in SITES:
                assert_allclose(activations[site], expected[site][indices, : batch.width], atol=1e-5)
    assert len(seen) == n_batches and sorted(index for indices in seen for index in indices) == [0, 1, 2]


def test_each_intervention_has_its_own_copy_and_is_recorded_after_its_edit(llama, task):
    z = plain.activation(llama, task.clean, plain.name("z", 1))
    with open_model(llama) as adapter:
        context = RunContext.for_any_input(adapter, {})
        interventions = [(ablation([Head(1, head)], "zero"), context) for head in (0, 3)]
        recorded = Driver(adapter).run(task.clean, interventions=interventions, record=[("z", 1)]).activations["z", 1]
    for copy, head in zip(recorded.chunk(2), (0, 3), strict=True):
        assert_allclose(copy, z * (torch.arange(4) != head)[:, None], atol=1e-5)


def test_an_observer_sees_the_real_pass_of_a_path_patch_and_no_extra_one(llama, task):
    seen = []
    with open_model(llama) as adapter:
        driver, path = Driver(adapter), path_patch(adapter, (Head(0, 1),), (Head(1, 2),), "k")
        path.require_possible(adapter)
        runs = PairedRuns(driver, task, METRICS["logprob"], "clean", required_readings(driver, [path]))
        driver.run(task.clean, interventions=[(path, runs.context)], observers=[(("z", 1), seen.append)])
    (z,) = seen
    changed = (z - plain.activation(llama, task.clean, plain.name("z", 1))).abs().amax((0, 1, 3))
    assert (changed > 1e-4).tolist() == [False, False, True, False]


def test_chunks_record_what_a_whole_run_does(llama, task):
    with open_model(llama) as adapter:
        chunks = kv_cache_chunks.chunks(adapter, task.width, 5)
        recorded = [Driver(adapter).run(task.clean, record=SITES, chunk=chunk).activations["z", 1] for chunk in chunks]
    assert [z.shape[1] for z in recorded] == [5, 5, 4]
    assert_allclose(torch.cat(recorded, dim=1), plain.activation(llama, task.clean, plain.name("z", 1)), atol=1e-5)
