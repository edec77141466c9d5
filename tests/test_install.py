"""The installed command works away from the checkout."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.helpers import ROOT, TRANSFORMER

pytestmark = pytest.mark.network


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs(source):
    pip = [sys.executable, "-m", "pip", "-q"]
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", ROOT], check=True)
        (requirement,) = Path().glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", "site", requirement], check=True)

    # With -S, the dependencies are on the path and the editable install's hook is not.
    environment = {"PYTHONPATH": f"site:{sysconfig.get_path('purelib')}", "ORT_DISABLE_TELEMETRY": "1"}
    arguments = [TRANSFORMER, "--gelu=erf", "-o", "out.onnx", "--no-latency", "--html", "report.html"]
    subprocess.run([sys.executable, "-S", "site/bin/act-rewrite", *arguments], check=True, env=environment)
    assert "PASS" in Path("report.html").read_text()
