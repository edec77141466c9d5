"""No file of the user's is lost."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.helpers import FAST_GELU, X, build, cli, codes, edit, measured, ops, tree


@pytest.fixture
def model():
    Path("d").mkdir()
    for number in range(5):
        np.savez(f"d/sample-{number:04}.npz", x=X + number)
    Path("c.toml").write_text("no-latency = true\n")
    Path("alias").symlink_to("d")
    return build(FAST_GELU)


@pytest.mark.parametrize(
    "arguments",
    [
        "--inputs d/sample-0003.npz --save-inputs d",
        "--inputs d --save-inputs alias",
        "--inputs d/sample-0003.npz --save-inputs d/sample-0003.npz",
        "--inputs d --json d/sample-0001.npz",
        "--inputs d -o alias/sample-0001.npz",
        "--config c.toml --markdown c.toml",
        "--config c.toml -o c.toml",
        "--save-inputs s.npz --json s.npz",
        "--save-inputs d --html d/sample-0000.npz",
        "--json r --junit ./r",
        "--auto -o o.onnx --json o.onnx.toml",
    ],
)
def test_what_a_run_writes_may_be_nothing_that_it_reads_or_also_writes(model, arguments):
    before = tree(".")
    assert (cli(model, *arguments.split()).exit_code, tree(".")) == (2, before)


def test_saving_fewer_samples_removes_only_those_that_the_tool_saved(model):
    measured(model, save_inputs="new", samples=4)
    Path("d/sample-0004.npz").replace("new/sample-0009.npz")
    result = measured(model, save_inputs="new", samples=2)
    assert sorted(each.stem[-1] for each in Path("new").iterdir()) == ["0", "1", "9"]
    assert "other-samples" in codes(result.warnings)


def test_a_path_that_ends_in_a_slash_is_a_folder(model):
    assert edit(model, output="new/").output == str(Path("new/model.rewritten.onnx"))
    assert "Tanh" in ops("new/model.rewritten.onnx")


@pytest.mark.parametrize("external", [False, True])
def test_a_link_is_written_through_and_the_mode_is_kept(model, external):
    weighty = onnx.load(build(f"{FAST_GELU} z = Neg(w)", w=np.ones(9000, np.float32)))
    onnx.save(weighty, model, save_as_external_data=external)
    Path("d/real.onnx").touch(0o600)
    Path("link.onnx").symlink_to("d/real.onnx")
    edit(model, output="link.onnx")
    assert (Path("link.onnx").is_symlink(), Path("d/real.onnx").stat().st_mode & 0o777) == (True, 0o600)
    assert measured("link.onnx", dry_run=True).verdict == "pass"


def test_an_object_array_that_no_input_needs_is_ignored(model):
    np.savez("in.npz", x=X, notes=np.array([{"by": "a script"}], object))
    assert measured(model, inputs="in.npz").verdict == "pass"
