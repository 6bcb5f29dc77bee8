"""The rules of the layout in docs/internals.md."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest

from wdsproc.codecs.registry import CODECS

ROOT = Path(__file__).parent.parent
FEATURES = ("tokenizing", "checking", "packing", "exporting", "training", "inspecting")
LAYERS = [
    ("cli",),
    FEATURES,
    *(
        (name,)
        for name in (
            "runtime",
            "sequences",
            "folder",
            "codecs",
            "corpus",
            "audio",
            "samples",
            "tar",
            "storage",
            "core",
        )
    ),
]
FOR_ONE_TRAINER = [
    ("exporting", "registry.py"),
    *(("exporting", "formats", name) for name in ("trainers.py", "omnivoice.py", "cosyvoice.py")),
]


@cache
def trees(folder):
    return {path.relative_to(ROOT): ast.parse(path.read_text()) for path in (ROOT / folder).rglob("*.py")}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down_and_features_stand_apart():
    height = {name: number for number, names in enumerate(LAYERS) for name in names}
    wrong = [
        (str(path), ".".join(target))
        for path, tree in trees("wdsproc").items()
        for target in imports(tree)
        if len(path.parts) > 2 and target[0] == "wdsproc" and target[1] != path.parts[1]
        if height.get(target[1], -1) <= height[path.parts[1]]
    ]
    assert not wrong


@pytest.mark.parametrize(
    ("folder", "others"),
    [
        ("tests", ["tools"]),
        ("tools", ["tests"]),
        ("devkit", ["tests", "tools"]),
        ("wdsproc", ["tests", "tools", "devkit"]),
    ],
)
def test_tests_and_tools_do_not_import_each_other(folder, others):
    scripts = [path.stem for path in (ROOT / "tools").iterdir() if path.stem != "tests"]
    banned = {*others, *scripts * ("tools" in others)}
    assert not [str(path) for path, tree in trees(folder).items() for to in imports(tree) if to[0] in banned]


def test_no_job_names_a_codec_and_only_folder_names_its_files():
    for path, tree in trees("wdsproc").items():
        texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        if path.parts[1] != "codecs" and path.parts[1:] not in FOR_ONE_TRAINER:
            assert not texts & (CODECS.keys() - {"s3"}), path  # That is also the scheme of S3.
        if path.parts[1] != "folder":
            assert not re.search(
                r"\b(receipt_path|index_path|RECEIPTS|RUNS|parse_record)\b", ast.unparse(tree)
            ), path
