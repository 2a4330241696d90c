import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.io
import pytest
from results import RESULTS

import circuits
from circuits import CircuitsError
from circuits.results import Result
from circuits.store import saved_results

pytestmark = [
    pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning"),
    pytest.mark.usefixtures("no_trials", "short_search"),
]
STORED = Path(__file__).parent.parent / "stored"


def figures(result):
    with pytest.raises(CircuitsError) as caught:
        result.plot("?")
    return [result.plot(kind) for kind in re.search("one of (.*), not", str(caught.value))[1].split(", ")]


def assert_round_trip(result, folder):
    defaults = plotly.io.renderers.default, plotly.io.templates.default
    loaded = circuits.load_result(circuits.save_result(result, folder / "r.json"))
    assert type(loaded) is type(result) and loaded.to_dict() == result.to_dict() and repr(loaded) == repr(result)
    assert len(result.to_frame()) and len(repr(result)) < 3000 and not re.search(r"array\(|\bnan\b", repr(result), re.I)
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    drawn = figures(result)
    assert all(one.data for one in drawn) and [one.to_json() for one in drawn] == [
        one.to_json() for one in figures(loaded)
    ]
    assert (plotly.io.renderers.default, plotly.io.templates.default) == defaults

    (folder / "printed.json").write_text(json.dumps(result.to_dict(), allow_nan=False))
    printed = circuits.load_result(folder / "printed.json")
    assert printed.to_dict() == result.to_dict() and printed.plot().to_json() == drawn[0].to_json()
    return loaded


@pytest.mark.parametrize("name", RESULTS)
def test_every_result_is_strict_json_a_table_and_figures_and_loads_again(name, worded_model, toy, task, tmp_path):
    result = RESULTS[name](worded_model, task)
    loaded = assert_round_trip(result, tmp_path)
    if name == "prompts":
        np.testing.assert_array_equal(loaded.per_example["L1H1"][0], result.per_example["L1H1"][0])
    if name == "circuit":
        assert circuits.faithfulness(toy, circuits.induction_task(toy), loaded).faithfulness > 0.99
    if name == "report with text":
        assert loaded.save(tmp_path / "a.html").read_text() == result.save(tmp_path / "b.html").read_text()
        assert len(loaded.text.to_frame()) == 41


def test_a_training_run_loads_again_and_so_does_its_history(trained, tmp_path):
    assert_round_trip(trained, tmp_path)
    assert circuits.load_result(Path(trained.folder) / "training.json").history == trained.history


def test_no_kind_of_result_is_left_out():
    def below(kind):
        return {name for one in kind.__subclasses__() for name in (one.__name__, *below(one))}

    for name in circuits.__all__:
        getattr(circuits, name)
    circuits.handbuilt.run_toy, circuits.handbuilt.weights, circuits.cost.estimate, circuits.limits.dilution  # noqa: B018
    stored = {json.loads(path.read_text())["result"] for path in STORED.glob("result-v1/*.json")}
    assert below(Result) - {"_PatchingResult"} == set(saved_results._MODULE_OF_CLASS) == stored


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("result-v*/*.json")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_stored_results_open_whole(path, tmp_path):
    result, content = circuits.load_result(path), json.loads(path.read_text())
    again = json.loads(circuits.save_result(result, tmp_path / "r.json").read_text())

    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], own) for key, own in old.items())
        return all(holds(*pair) for pair in zip(new, old, strict=True)) if isinstance(old, list) else new == old

    assert holds(again, content) and result.plot().data


def test_provenance_has_every_option_and_tells_tasks_apart(worded_model, task):
    about = circuits.patch_path(
        worded_model, task, iter(["L0H0"]), (1, 0), into="v", positions=np.array([-1])
    ).provenance
    assert about["options"] == dict(
        senders=["L0H0"],
        receivers=[1, 0],
        into="v",
        through_mlps=False,
        method="resample",
        positions=[-1],
        direction="noise",
        metric=None,
        memory_mb=None,
    )
    padded, changed = task.clean.clone(), task.clean.clone()
    padded[0, -1], changed[0, 1] = 0, 0
    others = (replace(task, clean=padded), replace(task, clean=changed), replace(task, answers=task.wrong_answers))
    hashes = [circuits.logit_attribution(worded_model, one).provenance["task_sha256"] for one in others]
    assert [one == about["task_sha256"] for one in hashes] == [True, False, False]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"version": 2}, "upgrade"),
        ({"result": "os.system"}, "does not know"),
        ({"checks": 3}, "damaged: expected a list"),
        ({"checks": []}, "damaged"),
        ({"provenance": {}}, "damaged: it lacks 'model'"),
        ({"accuracy_by_position": ["x"]}, "damaged"),
    ],
)
def test_a_damaged_result_gets_one_line(change, message, tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(json.loads((STORED / "result-v1/Verdict.json").read_text()) | change))
    with pytest.raises(CircuitsError, match=message):
        circuits.load_result(tmp_path / "r.json")


def test_what_is_no_result_is_refused(toy, tmp_path):
    with pytest.raises(CircuitsError, match="is no saved result"):
        circuits.load_result(STORED / "model-v1/circuits.json")
    with pytest.raises(CircuitsError, match="is no result"):
        circuits.save_result(toy, tmp_path / "r.json")


def test_a_page_is_drawn_again_without_the_model(cli, tmp_path, monkeypatch):
    (tmp_path / "r.json").write_text(json.dumps(cli.json("report", "toy", "-o", tmp_path / "first.html")))
    monkeypatch.setattr("circuits.probe.model.loading.any_model.for_analysis", None)
    cli.text("report", tmp_path / "r.json", "-o", tmp_path / "again.html")
    assert (tmp_path / "again.html").read_text() == (tmp_path / "first.html").read_text()
    for name, words in (
        ("result-v1/Verdict", "holds no attention patterns"),
        ("result-v1/Circuit", "Edges drawn"),
        ("result-v0/report", "To pass"),
    ):
        cli.text("report", STORED / f"{name}.json", "-o", tmp_path / "page.html")
        assert words in (tmp_path / "page.html").read_text()
    assert "not of a Sweep" in cli.error("report", STORED / "result-v1/Sweep.json", "-o", tmp_path / "page.html")


def without_each_key(content):
    """Yields copies that each lack one key: at any depth, but of a list only in its first item."""
    items = (
        content.items() if isinstance(content, dict) else enumerate(content[:1]) if isinstance(content, list) else ()
    )
    for key, value in items:
        if isinstance(content, dict):
            yield (key,), {name: kept for name, kept in content.items() if name != key}
        for path, changed in without_each_key(value):
            yield (key, *path), content | {key: changed} if isinstance(content, dict) else [changed, *content[1:]]


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(STORED.glob("result-v1/*.json")), ids=lambda path: path.stem)
def test_a_result_that_lacks_any_key_works_or_gets_one_line(path, tmp_path, cli):
    whole, outcomes = circuits.load_result(path), set()
    for _, content in without_each_key(json.loads(path.read_text())):
        (damaged := tmp_path / "r.json").write_text(json.dumps(content))
        for use in (lambda r: r.to_frame(), lambda r: r.plot(), lambda r: repr(circuits.compare(r, whole))):
            try:
                use(circuits.load_result(damaged))
                outcomes.add("works")
            except CircuitsError:
                outcomes.add("refused")
        if path.stem in ("Report", "Verdict", "Circuit", "Explanation", "Audit") and len(_) < 3:
            assert cli.run("report", damaged, "-o", tmp_path / "r.html")[0] in (0, 2)
    assert "refused" in outcomes


@pytest.mark.parametrize("name, key", [("Verdict", "induction_heads"), ("Verdict", "route"), ("Sweep", "method")])
def test_a_missing_field_is_never_given_its_default(name, key, tmp_path):
    content = json.loads((STORED / f"result-v1/{name}.json").read_text())
    (tmp_path / "r.json").write_text(json.dumps({name: kept for name, kept in content.items() if name != key}))
    with pytest.raises(CircuitsError, match=f"damaged: it lacks '{key}'"):
        circuits.load_result(tmp_path / "r.json")
