import pytest

from aotpress.building.tuning.tuner import Tuner


@pytest.fixture(autouse=True)
def _timed_by_work(monkeypatch):
    """Or a busy machine's timings would decide which plan a package has."""

    def attempt(tuner, plan, *rest, attempt=Tuner._try):
        work = (plan.lossy.steps - len(plan.lossy.cached) + 1) * (1 + plan.lossy.mean_share)
        return attempt(tuner, plan, *rest).model_copy(update={"seconds": work / 1000})

    monkeypatch.setattr(Tuner, "_try", attempt)
