from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.linalg  # noqa: F401  (loads its BLAS, so that it is limited too)
from threadpoolctl import threadpool_limits

from jaxridge._data import splits as _splits
from jaxridge._sweeps import request as _request
from jaxridge._sweeps.kernels import plan as _plan
from jaxridge._sweeps.running import devices as _devices

# Test processes already fill the cores, and idle BLAS threads spin.
threadpool_limits(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in (item for item in items if item.get_closest_marker("sampled")):
        if item.function in seen:
            item.add_marker("slow")
        seen.add(item.function)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Each precision, under the x64 flag that goes with it."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture
def routes(monkeypatch):
    """Records the routes `taken` by grids, and can `force` one on a small job."""

    def stage(task, mesh, job):
        direct = "direct" if job.plan.direct else "repairs" if job.repairs else "updates"
        if not job.plan.direct and not job.repairs:
            direct = "grams" if job.plan.wide else "rows" if job.plan.along_rows else direct
        blocks = None if job.repairs else job.blocks
        spy.taken.append(direct if not blocks else "blocks" if blocks.borders else "checkpoints")
        return _devices.stage(task, mesh, job)

    def force(route):
        monkeypatch.setattr(_plan, "_WORTH_STAGES", (0, 0) if "stages" in route else ())
        if route.startswith(("blocks", "checkpoints")):
            monkeypatch.setattr(_plan.Plan, "cost", lambda plan: 1e12 * (1 + plan.direct))
        if route in ("grams", "rows", "updates", "direct"):
            cost = _plan.Plan.cost
            wanted = dict(
                grams=lambda plan: plan.wide,
                rows=lambda plan: len(plan.ps) > 1 and not plan.groups,
                updates=lambda plan: not plan.direct,
                direct=lambda plan: plan.direct,
            )[route]
            monkeypatch.setattr(_plan.Plan, "cost", lambda x: cost(x) / (1 + 1e3 * wanted(x)))

    spy = SimpleNamespace(taken=[], force=force)
    monkeypatch.setattr(_request, "stage", stage)
    monkeypatch.setattr(_request, "make_plan", _plan.make_plan.__wrapped__)
    monkeypatch.setattr(_plan, "plan_columns", _plan.plan_columns.__wrapped__)
    return spy


@pytest.fixture
def merged_folds(monkeypatch):
    """Folds merge moments, as they do for tables too large for a test."""
    monkeypatch.setattr(_splits, "_LEAST_WORK", (0, 0))
    monkeypatch.setattr(_splits, "_plan_of_count", _splits._plan)
