import pytest

from tests.soak.run import soak


@pytest.mark.parametrize("frontends", [1, pytest.param(3, marks=pytest.mark.tools)])
def test_a_short_soak_has_no_wrong_answer_failed_request_or_growth(tmp_path, frontends):
    report = soak(tmp_path, seconds=12, rounds=2, seed=0, real_models=False, frontends=frontends)
    assert report.problems == []
    assert report.events.pop("front ends killed", 0) == (2 if frontends > 1 else 0)
    assert len(report.events) == 5
    assert report.is_flat(), report.readings
