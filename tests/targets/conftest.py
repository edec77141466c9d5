import pytest

import act_rewrite
from act_rewrite.runtimes import worker
from tests.conftest import SharedWorker


@pytest.fixture(scope="session")
def stand_in_worker(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("site")).joinpath("sitecustomize.py").write_text(
        "import os, sys; os.environ['ORT_DISABLE_TELEMETRY'] = '1'\n"
        "from tests.targets import stand_in; sys.modules['act_rewrite.runtimes.tract'] = stand_in"
    )

    class StandIn(SharedWorker):
        def _started(self):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(worker.sys, "path", [str(folder), *worker.sys.path])
                return super()._started()

    yield (one := StandIn("tract"))
    one.stop()


@pytest.fixture
def faulty(stand_in_worker, one_worker_for_many_runs, monkeypatch):
    """Rewrites a model for the runtime of `stand_in.py`, which has the faults that are given."""
    monkeypatch.setattr("act_rewrite.pipeline.targeting.venue.Worker", lambda _: stand_in_worker)

    def rewrite(path, faults, **options):
        settings = {"target": "tract", "provider_options": faults, "latency": False, **options}
        return act_rewrite.rewrite(path, act_rewrite.Options(**settings))

    return rewrite
