"""The package as a whole: its layers, its public names, and a wheel of it outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import wdsproc
from devkit.toy import TOY
from wdsproc.cli.main import build_parser

ROOT = Path(__file__).parent.parent


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs" / "python.md").read_text()
    for name in set(wdsproc.__all__) - {"__version__"}:
        assert callable(getattr(wdsproc, name)) and f"`{name}`" in page


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w-]", "", text.replace(" ", "-")) for text in headings], page


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "wdsproc", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "tokenize" in run.stdout and "argparse" in run.stderr
    assert not re.search(r"\| +(torch|numpy|pyarrow)$", run.stderr, re.M)


def test_weights_can_be_hashed_before_torch_is_imported():
    code = "import sys, wdsproc.codecs.weights; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_flag_of_tokenize_clashes_with_torchrun():
    from torch.distributed.run import get_args_parser

    (commands,) = build_parser()._subparsers._group_actions
    flags = [
        flag for flag in commands.choices["tokenize"]._option_string_actions if flag not in ("-h", "--help")
    ]
    assert (
        get_args_parser().parse_args(["-m", "wdsproc", "tokenize", *flags]).training_script_args[1:] == flags
    )


def test_the_example_list_runs_as_it_is(cli, tmp_path):
    result = cli("tokenize", ROOT / "shards.example.txt", "-o", tmp_path, "--codec", TOY, "--json")
    assert (result.status, result.json["samples"]["written"]) == (0, 16)
    assert sum(path.stat().st_size for path in (ROOT / "wdsproc" / "examples").iterdir()) < 1.5e6


def test_the_demo_runs_from_a_wheel_and_its_snippet_works(tiny_weights, tmp_path, monkeypatch, capsys):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT / "wdsproc", source / "wdsproc", ignore=shutil.ignore_patterns("*.so", "__pycache__")
    )
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    # Without a compiler, which must not stop an install.
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    subprocess.run(build, check=True, capture_output=True, env=os.environ | {"CC": "false"})
    (wheel,) = source.glob("dist/*.whl")
    zipfile.ZipFile(wheel).extractall(site)
    assert (site / "wdsproc" / "py.typed").exists()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(site))
    demo = [sys.executable, "-m", "wdsproc", "demo", "--weights", tiny_weights("mimi")]
    said = subprocess.run(demo, capture_output=True, text=True, check=True).stderr
    (record,) = tmp_path.glob("wdsproc-demo/__wdsproc__/runs/*")
    assert json.loads(record.read_text())["root"].startswith(str(site))
    instructions = said.partition("To load them:")[2]  # The summary before this can have indented lines too.
    exec("\n".join(line[4:] for line in instructions.splitlines() if line.startswith("    ")))
    assert len(re.findall(r"^utt\d+ \(8, \d+\) \w", capsys.readouterr().out, re.M)) == 16


def numeric_flags():
    commands = next(action for action in build_parser()._actions if action.dest == "command").choices
    for command, parser in commands.items():
        needed = [word for a in parser._actions if a.required for word in (*a.option_strings[:1], "1")]
        for action in parser._actions:
            if action.type in (int, float) and action.dest != "seed":
                yield [command, *needed, f"{action.option_strings[0]}=-1"]


def test_every_command_refuses_a_negative_count(cli):
    calls = list(numeric_flags())
    assert ["status", "1", "--retries=-1"] in calls
    hubert = ["tokenize", "1", "-o", "1", "--codec", "hubert"]
    for words in [*calls, [*hubert, "--layer=-1"], [*hubert[:4], "--codebooks=-1"]]:
        result = cli(*words)
        assert result.status == 2 and f"{words[-1][:-3]} must be 0 or more" in result.err, words
