"""Rules for the layout of the source that import-linter's layers do not express."""

import ast
import re
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest

import circuits

SOURCE = Path(circuits.__file__).parent
MODULES = [path for path in SOURCE.rglob("*.py") if not path.name.startswith("__")]
MAY_KNOW_THE_BRIDGE = ("probe/model/", "store/native_model.py")
BRIDGE_ATTRIBUTES = {"blocks", "original_component", "original_model", "run_with_cache", "run_with_hooks", "hook_dict"}
# This module parses the names in other tools' circuits, some of which are hook names.
MAY_SPELL_HOOK_NAMES = ("probe/discovery/edge_names.py",)


def uses_of_bridge_insides(code, hook_names=True):
    uses = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and node.attr in BRIDGE_ATTRIBUTES:
            if node.attr != "blocks" or re.search("model|bridge|adapter", ast.unparse(node.value)):
                uses.append(ast.unparse(node))
        elif hook_names and isinstance(node, ast.Constant) and re.fullmatch(r"\S*\bhook_\w+", str(node.value)):
            uses.append(node.value)
    return uses


def test_only_the_adapter_knows_the_insides_of_transformer_lens():
    for path in MODULES:
        name = path.relative_to(SOURCE).as_posix()
        if not name.startswith(MAY_KNOW_THE_BRIDGE):
            assert uses_of_bridge_insides(path.read_text(), name not in MAY_SPELL_HOOK_NAMES) == [], name


def test_a_use_of_those_insides_is_noticed():
    code = 'model.blocks[0].attn.W_Q; cache[f"blocks.{layer}.attn.hook_pattern"]; layout.blocks'
    assert sorted(uses_of_bridge_insides(code)) == [".attn.hook_pattern", "model.blocks"]


def test_the_probe_cannot_read_the_blocks_of_a_hand_built_model():
    knowing = [path.relative_to(SOURCE).parts[0] for path in MODULES if "residual_blocks" in path.read_text()]
    assert set(knowing) == {"handbuilt", "store"}


def require_no_circle(imports):
    TopologicalSorter(imports).prepare()


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("circuits", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # `Result.plot` imports the figures when it is called.
    imports["circuits.results"].remove("circuits.plots.registry")
    require_no_circle(imports)

    imports["circuits.errors"].add("circuits.memory")
    with pytest.raises(CycleError):
        require_no_circle(imports)


def test_no_two_modules_have_the_same_name():
    counts = Counter(path.stem for path in MODULES)
    assert [name for name, count in counts.items() if count > 1] == []
