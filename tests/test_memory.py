"""The memory guard: what it counts as free, what it refuses, and whether its estimates hold."""

import re
import subprocess
import sys

import psutil
import pytest
import torch
from analyses import ANALYSES, ON_A_TASK
from families import reading, tiny
from peak_memory import Peak

import circuits
from circuits import CircuitsError, Task, memory
from circuits.probe.model.running import memory_estimates
from circuits.probe.model.running.open_model import open_model

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")
MB = 10**6


def long_task(length, examples=1):
    clean, corrupt = torch.randint(1, 50, (2, examples, length), generator=torch.Generator().manual_seed(0))
    return Task(clean, corrupt, [-1], clean[:, :1], corrupt[:, :1])


@pytest.mark.parametrize(
    "groups, files",
    [
        ("0::/", {"memory.max": 900, "memory.current": 700, "memory.stat": "inactive_file 60\nactive_file 40"}),
        (
            "0::/job/step",
            {"job/step/memory.max": "max", "job/memory.max": 400, "job/memory.current": 100, "job/memory.stat": ""},
        ),
        (
            "4:cpu:/\n3:memory:/not/mounted",
            {
                "memory/memory.limit_in_bytes": 500,
                "memory/memory.usage_in_bytes": 250,
                "memory/memory.stat": "inactive_file 7\ntotal_inactive_file 50",
            },
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, groups, files):
    for name, content in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_FILESYSTEM_ROOT", tmp_path)
    assert memory.free_bytes() == 300


@pytest.mark.skipif(not psutil.LINUX, reason="ulimit is read on Linux")
def test_ulimit_counts():
    code = """
import psutil, resource
from circuits import memory
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, -1))
print(memory.free_bytes())
"""
    assert 9e7 < int(subprocess.check_output([sys.executable, "-c", code])) <= 1e8


def test_a_gpu_is_asked_by_its_number_and_torchs_cache_is_free(monkeypatch, toy):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: ([10, 40_000][device.index] * MB, 80_000 * MB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: [0, 9_000][device.index] * MB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: [0, 5_000][device.index] * MB)
    with open_model(toy) as adapter:
        assert memory_estimates.budget(adapter) == 256 * MB
        adapter.device = torch.device("cuda:1")
        adapter.devices = {adapter.device}
        assert [memory_estimates.budget(adapter, wish) for wish in (None, 100, 10**6)] == [
            22_000 * MB,
            100 * MB,
            22_000 * MB,
        ]
    with pytest.raises(CircuitsError, match="about 2.00 GB, and 0.01 GB is free on cuda:0"):
        memory.require_room(2000 * MB, "it", torch.device("cuda:0"))


@pytest.fixture(scope="module")
def long_llama():
    return circuits.load(tiny("llama", max_position_embeddings=500_000))


@pytest.mark.parametrize("name", ON_A_TASK)
@pytest.mark.parametrize("length", [20_000, 500_000])
def test_a_task_that_cannot_fit_is_refused_before_memory_is_taken(name, length, long_llama, monkeypatch):
    task = long_task(length)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 8000 * MB)
    with (
        Peak() as peak,
        pytest.raises(CircuitsError, match=rf"{length:,} tokens .* about [\d,]+ GB, and 8.00 GB is free"),
    ):
        ON_A_TASK[name](long_llama, task)
    assert peak.most < 20 * MB


@pytest.mark.parametrize("name", ANALYSES)
def test_every_analysis_asks_the_guard(name, worded_model, task, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1000)
    with pytest.raises(CircuitsError, match="GB is free"):
        ANALYSES[name](worded_model, task)


def test_a_toy_too_large_is_refused(cli, monkeypatch):
    assert re.search(r"4,900 tokens would need about [\d.]+ GB, and .* is free", cli.error("toy", "--vocab-size", 4900))
    monkeypatch.setattr(memory, "free_bytes", lambda device: 100 * MB)
    for build in (circuits.handbuilt.induction_model, circuits.handbuilt.induction_weights):
        with pytest.raises(CircuitsError, match="0.10 GB is free"):
            build(2000, 64)


def measured_against_estimate(monkeypatch, call):
    needs, require_room = [], memory.require_room
    monkeypatch.setattr(memory, "require_room", lambda need, *rest: needs.append(need) or require_room(need, *rest))
    with Peak() as peak:
        call()
    return peak.most / max(needs)


def test_the_estimate_of_a_long_run_holds_and_is_not_far_above(family_name, monkeypatch):
    sizes = {} if family_name == "bloom" else {"max_position_embeddings": 600}
    model = circuits.load(tiny(family_name, **sizes))
    circuits.ablate(model, long_task(8), "L0H0")  # The first call tries the shortcuts, which is slow to watch.
    share = measured_against_estimate(monkeypatch, lambda: circuits.ablate(model, long_task(600), "L0H0"))
    assert 0.4 < share <= 1


@pytest.mark.parametrize("name", ["top", "patch_path", "logit_attribution", "text", "reach"])
def test_the_other_estimates_hold(name, monkeypatch, no_trials):
    model = reading(tiny("llama", max_position_embeddings=1100))
    calls = ON_A_TASK | {
        "text": lambda model, task: circuits.score_heads(model, text="A" + " B C" * 540),
        "reach": lambda model, task: circuits.reach(model, 1100, n_sequences=1),
    }
    assert 0.25 < measured_against_estimate(monkeypatch, lambda: calls[name](model, long_task(600))) <= 1


def test_a_sweep_keeps_to_its_budget(llama):
    with Peak() as peak:
        circuits.patch_heads(llama, long_task(40, examples=60), memory_mb=3)
    assert MB < peak.most < 3 * MB
