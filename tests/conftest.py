import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    """Tests write to plain relative names, and never see this project's own pyproject.toml."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    """No test asserts a time, so the fewest pairs will do."""
    monkeypatch.setattr("act_rewrite.pipeline.evidence.BUDGET_SECONDS", 0)
    monkeypatch.setattr("act_rewrite.pipeline.trace.BUDGET_SECONDS", 0)
