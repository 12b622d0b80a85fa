"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import inspect
import re
from collections import defaultdict
from pathlib import Path

import pytest

import evalkit as ek

PACKAGE = Path(ek.__file__).parent
MAIN_CLASSES = [ek.Workspace, ek.Dataset, ek.Execution, ek.Comparison]


def classes():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                yield node.name, path.relative_to(PACKAGE).as_posix()


def methods(owner):
    return {
        name: member
        for name, member in vars(owner).items()
        if inspect.isfunction(member) and not name.startswith("_")
    }


@pytest.mark.slow
def test_no_two_public_classes_share_a_name():
    homes = defaultdict(list)
    for name, path in classes():
        homes[name].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


@pytest.mark.parametrize("owner", MAIN_CLASSES)
def test_a_main_class_inherits_no_public_method(owner):
    public = {name for name in dir(owner) if not name.startswith("_")}
    assert public - set(vars(owner)) == set()


@pytest.mark.parametrize("owner", MAIN_CLASSES)
def test_each_method_of_a_main_class_has_an_example(owner):
    assert [name for name, method in methods(owner).items() if ">>>" not in method.__doc__] == []


@pytest.mark.parametrize(
    "function", [ek.Execution.run, ek.Dataset.evaluate, ek.Workspace.optimize, ek.evaluator]
)
def test_editors_can_show_every_keyword(function):
    for parameter in inspect.signature(function).parameters.values():
        assert parameter.kind != parameter.VAR_KEYWORD or "Unpack" in str(parameter.annotation)


@pytest.mark.slow
def test_every_type_that_a_method_returns_is_exported():
    ours, exported = dict(classes()), set(dir(ek)) | {"Figure", "Plots", "Explorer"}
    owners = [getattr(ek, name) for name in dir(ek) if ours.get(name, "").startswith("api/")]
    annotations = [
        inspect.signature(method).return_annotation
        for owner in owners
        for method in methods(owner).values()
    ]
    returned = set(re.findall(r"\w+", str(annotations).replace("pyarrow.lib.Table", "")))
    assert returned & set(ours) - exported == set()


def test_the_architecture_page_names_files_that_exist():
    page = (PACKAGE.parent / "docs/architecture.md").read_text(encoding="utf-8")
    named = set(re.findall(r"`((?:[a-z_]+/)+[a-z_]+\.(?:py|js))`", page))
    assert named
    assert {n for n in named if not (PACKAGE / n).exists() and not Path(n).exists()} == set()
