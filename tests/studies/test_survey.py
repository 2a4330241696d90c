import csv
import json
import multiprocessing
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import shortened
import torch
from families import tiny
from transformers import AutoModelForCausalLM

import circuits
from circuits.cli import main
from circuits.studies.survey import jobs as survey

pytestmark = pytest.mark.usefixtures("short_search")


@pytest.fixture(scope="module")
def names(trained):
    return [f"{trained.folder}@{checkpoint}" for checkpoint in trained.checkpoints]


@pytest.fixture(scope="module")
def serial(names):
    with shortened.short_search():
        return circuits.run_survey(names)


@pytest.fixture
def measured(monkeypatch):
    jobs, probe = [], survey._measure_model
    monkeypatch.setattr(survey, "_measure_model", lambda job: jobs.append(job) or probe(job))
    return jobs


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_same(found, expected):
    """Up to rounding: workers sum with another number of threads."""
    assert [row["weights_sha256"] for row in found] == [row["weights_sha256"] for row in expected]
    for a, b in zip(found, expected, strict=True):
        assert (a["verdict"], a["induction_heads"]) == (b["verdict"], b["induction_heads"])
        assert (a["accuracy"], a["induction"]) == pytest.approx((b["accuracy"], b["induction"]), abs=1e-4)


def test_checkpoints_go_from_absent_to_confirmed(serial):
    verdicts = list(serial.to_frame().verdict)
    assert verdicts[:3] == ["absent"] * 3 and verdicts[-3:] == ["confirmed"] * 3
    assert list(serial.plot().data[0].x) == list(range(0, 501, 50))


def test_any_executor_gives_the_same(names, serial):
    with ThreadPoolExecutor(2) as executor:
        assert_same(circuits.run_survey(names[::5], executor=executor).models, serial.models[::5])


def test_a_failure_is_a_row_and_text_stays_text(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("=1+1")
    rows = cli.json("survey", "=1+1", "toy", "-o", "out")["models"]
    assert "no config.json" in rows[0]["error"] and "verdict" not in rows[0] and rows[1]["verdict"] == "confirmed"
    assert next(csv.DictReader((tmp_path / "out/survey.csv").read_text().splitlines()))["model"] == "'=1+1"
    assert len(list((tmp_path / "out/results").iterdir())) == 1 and (tmp_path / "out/survey.html").exists()


def test_the_same_weights_twice_are_flagged(trained, names):
    with pytest.warns(circuits.CircuitsWarning, match="same weights"):
        rows = circuits.run_survey([trained.folder, names[0], names[-1]]).models
    assert [row["same_weights_as"] for row in rows] == [None, None, trained.folder]


def test_only_results_of_the_same_settings_and_model_are_reused(tmp_path, measured):
    model = tmp_path / "model"
    circuits.train(model, steps=1)
    first = circuits.run_survey([model], tmp_path)
    assert circuits.run_survey([model], tmp_path).to_dict() == first.to_dict() and len(measured) == 1
    for settings in ({"seed": 1}, {"n_sequences": 4}, {"dtype": "float64"}, {"device": "cpu"}):
        circuits.run_survey([model], tmp_path, **settings)
    circuits.train(model, steps=2, overwrite=True)
    circuits.run_survey([model], tmp_path)
    assert len(measured) == 6


def test_an_entry_of_an_earlier_method_opens_and_is_kept_but_not_reused(request, tmp_path, measured):
    shutil.copytree(request.config.rootpath / "tests/stored" / "survey-v1", tmp_path / "out")
    (entry,) = tmp_path.glob("out/results/*.json")
    stored = entry.read_text()
    (row,) = (survey := circuits.load_result(entry)).models
    assert json.loads(stored)["result"].items() <= row.items() and row["model"] == "toy" and survey.plot().data
    circuits.run_survey(["toy"], tmp_path / "out")
    assert len(measured) == 1 and entry.read_text() == stored


def test_an_adapters_result_is_not_reused_after_its_base_was_replaced(tmp_path, measured):
    tiny("llama").save_pretrained(base := tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["v_proj"])
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(tmp_path / "adapter")

    def weights():
        return circuits.run_survey([tmp_path / "adapter"], tmp_path / "out").models[0]["weights_sha256"]

    assert weights() == (first := weights()) and len(measured) == 1
    tiny("llama", seed=1).save_pretrained(base)
    assert weights() != first


@pytest.mark.parametrize("method", [{}, {"method": 1}])
def test_an_older_workers_verdict_is_an_error_and_is_not_stored(method, tmp_path):
    class OlderWorker(ThreadPoolExecutor):
        def submit(self, run_job, job):
            return super().submit(lambda: {k: v for k, v in run_job(job).items() if k != "method"} | method)

    with OlderWorker() as executor:
        (row,) = circuits.run_survey(["toy"], tmp_path, executor=executor).models
    assert "another version" in row["error"] and not list(tmp_path.glob("results/*.json"))


def run_command(*arguments):
    torch.set_num_threads(1)  # A forked process has none of its parent's other threads.
    main(list(arguments))


def test_after_a_kill_nothing_finished_is_redone(names, serial, tmp_path, measured):
    names = names[::2]
    process = multiprocessing.Process(target=run_command, args=("survey", *names, "-o", str(tmp_path)))
    process.start()
    try:
        wait_for(lambda: len(list(tmp_path.glob("results/*.json"))) >= 2)
    finally:
        process.kill()
        process.join()
    finished = [json.loads(path.read_text()) for path in tmp_path.glob("results/*.json")]
    assert_same(circuits.run_survey(names, tmp_path).models, serial.models[::2])
    assert 0 < len(measured) == len(names) - len(finished)


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_though_a_worker_dies(names, serial, cli):
    distributed = pytest.importorskip("distributed")
    options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    # Without its dashboard the scheduler still serves HTTP, by default on every interface.
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster:
        killed = []

        def kill_a_busy_worker():
            wait_for(lambda: any(worker.processing for worker in cluster.scheduler.workers.values()))
            busy = next(worker for worker in cluster.scheduler.workers.values() if worker.processing)
            os.kill(busy.pid, signal.SIGKILL)
            killed.append(busy.pid)

        killer = threading.Thread(target=kill_a_busy_worker)
        killer.start()
        rows = cli.json("survey", *names, "--scheduler", cluster.scheduler_address)["models"]
        killer.join()
    assert killed
    assert_same(rows, serial.models)
