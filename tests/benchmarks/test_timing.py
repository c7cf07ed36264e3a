"""Timing comparisons, with a fake clock."""

from types import SimpleNamespace

import pytest

from benchmarks import timing


@pytest.mark.parametrize("slowdown_index", range(12))
def test_speed_up_is_unaffected_by_a_cpu_slowdown(monkeypatch, slowdown_index):
    durations = []

    def make_fake_call(seconds):
        return lambda: durations.append(seconds * (2 if len(durations) >= slowdown_index else 1))

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(durations)))
    comparison = timing.compare_timings(
        make_fake_call(1), {"fast": make_fake_call(5), "slow": make_fake_call(20)}, budget_seconds=0
    )
    assert (comparison.baseline_name, comparison.speed_up) == ("fast", 5)
    assert len(durations) == 3 * (1 + timing.ROUND_COUNT)
