import copy
import json
from pathlib import Path

import pytest

import circuits
from circuits.store import formats
from circuits.store.upgrades import upgrade

STORED = Path(__file__).parent.parent / "stored"
OLD = [STORED / "model-v1/circuits.json", STORED / "model-v2/circuits.json", *sorted(STORED.glob("result-v0/*.json"))]
OLD += [STORED / f"result-v1/{name}.json" for name in ("Circuit", "Composition", "OVCopying", "Report", "Survey")]
OLD.append(STORED / "result-v1/SelfTest.json")
OLD += STORED.glob("survey-v1/results/*.json")


def sample_name(path):
    return f"{path.parent.name}-{path.stem}"


@pytest.mark.parametrize("path", OLD, ids=sample_name)
def test_an_old_document_becomes_current_in_one_step(path):
    document = json.loads(path.read_text())
    original = copy.deepcopy(document)
    upgraded = upgrade(document)
    current = formats.MODEL if path.name == "circuits.json" else formats.RESULT
    if path.parent.name == "results":
        current = formats.SURVEY_ENTRY
    assert current.header().items() <= upgraded.items()
    assert upgrade(upgraded) == upgraded
    assert document == original
    assert "slow_paths" not in json.dumps(upgraded)


@pytest.mark.parametrize("path", sorted(set(STORED.rglob("*.json")) - set(OLD)), ids=sample_name)
def test_a_current_document_is_left_alone(path):
    assert upgrade(json.loads(path.read_text())) == json.loads(path.read_text())


@pytest.mark.parametrize(
    "name, later_keys",
    [
        ("Attention", []),
        ("Attribution", ["others", "others_per_example"]),
        ("Composition", []),
        ("Cost", ["state_bytes"]),
        ("Curves", ["log_x", "log_y"]),
        ("Effect", ["rows", "tokens", "notes"]),
        ("InContext", ["difference", "random_difference"]),
        ("OVCopying", []),
        ("Reach", []),
        ("SelfTest", ["random"]),
        ("Survey", []),
        ("TrainingRun", []),
    ],
)
def test_the_first_releases_other_results_open(name, later_keys, tmp_path):
    content = json.loads((STORED / f"result-v1/{name}.json").read_text())
    for key in ("format", "version", "result", *later_keys):
        del content[key]
    if name == "Attention":
        del content["provenance"]["examples"]
    (tmp_path / "old.json").write_text(json.dumps(content))
    result = circuits.load_result(tmp_path / "old.json")
    assert type(result).__name__ == name
    assert circuits.load_result(circuits.save_result(result, tmp_path / "new.json")).to_dict() == result.to_dict()


def test_a_model_without_mlps_is_saved_in_the_current_version(tmp_path):
    circuits.save(circuits.load(STORED / "model-v1"), tmp_path)
    saved = json.loads((tmp_path / "circuits.json").read_text())
    assert saved == upgrade(json.loads((STORED / "model-v1/circuits.json").read_text()))
    assert (saved["version"], saved["sizes"]["d_mlp"]) == (3, 0)
