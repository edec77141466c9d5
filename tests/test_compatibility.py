"""What was written by or for a release keeps working. Nothing in `released/` is ever made again."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

from tests.helpers import TRANSFORMER, report

RELEASES = sorted((Path(__file__).parent / "released").iterdir())
# These depend on the machine, or are for people to read.
MAY_DIFFER = {"device", "message", "activation_share", "low", "high"}

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda each: each.name)


def assert_within(old, new):
    if isinstance(old, dict):
        assert old.keys() <= new.keys()
        for key in old.keys() - MAY_DIFFER:
            assert_within(old[key], new[key])
    elif isinstance(old, list):
        for ours, theirs in zip(old, new, strict=True):
            assert_within(ours, theirs)
    else:
        assert new == (pytest.approx(old, rel=0.02) if isinstance(old, float) else old)


@pytest.mark.parametrize("inputs", ["samples", "samples.npz"])
def test_its_configuration_and_saved_inputs_give_all_that_its_report_held(release, inputs):
    shutil.copytree(release, ".", dirs_exist_ok=True)
    shutil.copy(TRANSFORMER, "m.onnx")
    old = json.loads(Path("report.json").read_text())
    old["inputs"]["source"] = inputs
    new = report("m.onnx", "--config=settings.toml", "--dry-run", "--trace", "--inputs", inputs)
    assert_within(old, new)


def test_a_program_written_for_it_prints_the_same(release, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["program.py", str(TRANSFORMER)])
    runpy.run_path(str(release / "program.py"))
    assert capsys.readouterr().out == (release / "program.txt").read_text()
