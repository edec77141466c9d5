from pathlib import Path

import numpy as np
import pytest

from tests.helpers import build, cli, report

BOTH = "g = com.microsoft.FastGelu(x) y = HardSwish(g)"
PROJECT = """
[project]
name = "theirs"

[tool.act-rewrite]
gelu = "erf"
set = { hardswish = "clip" }
max_abs = 1e-9
no-latency = true
dim = { N = 7 }
"""


def forms(result):
    return [site["form"] for site in result["sites"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_pyproject_is_found_from_a_folder_below(encoding, monkeypatch):
    Path("pyproject.toml").write_text(PROJECT, encoding, newline="\r\n")
    Path("below").mkdir()
    monkeypatch.chdir("below")
    result = report(build(BOTH), exit_code=1)
    assert (forms(result), result["latency"], result["inputs"]["shapes"]) == (
        ["erf", "clip"],
        None,
        {"x": [7]},
    )
    assert report("compare", "model.onnx", "model.onnx")["inputs"]["shapes"] == {"x": [7]}


def test_flags_win_name_by_name():
    Path("pyproject.toml").write_text(PROJECT)
    np.save("x.npy", np.ones(3))
    result = report(build(BOTH), "--set=GELU=pow", "--max-abs=1", "--latency", "--inputs=x.npy")
    assert (forms(result), result["inputs"]["shapes"]) == (["pow", "clip"], {"x": [3]})
    assert result["latency"]


def test_a_config_file_replaces_pyproject_and_its_paths_start_from_its_folder():
    Path("pyproject.toml").write_text(PROJECT)
    Path("ci").mkdir()
    Path("ci/gate.toml").write_text('avoid = ["HardSwish"]\nverify = false\noutput = "out.onnx"')
    result = report(build(BOTH), "--config=ci/gate.toml")
    assert (forms(result), result["output"], result["verdict"]) == (
        ["hardsigmoid"],
        "ci/out.onnx",
        "unchecked",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-rel-12 = 1", "Unknown key 'max-rel-12'. Did you mean 'max-rel-l2'?"),
        ('samples = "many"', "'samples'"),
        ("samples = 2.5", "'samples'"),
        ('fuse = "yes"', "true or false"),
        ('gelu = ["erf"]', "'gelu' must be FORM"),
        ("shape = { x = [1.5] }", "'shape'"),
        ("gelu = erf", "line 1"),
        ("[tool]\nact-rewrite = 1", "must be a table"),
        ("[tool.act-rewrit]\ngelu = 'erf'", "has no [tool.act-rewrite]"),
    ],
)
def test_a_wrong_file_is_exit_2_and_names_the_key(text, message):
    Path("gate.toml").write_text(text)
    result = cli(build(BOTH), "--config", "gate.toml")
    assert result.exit_code == 2
    assert message in result.stderr
    assert "gate.toml" in result.stderr
