"""Reservations stay within the budget, and the allowance follows quality."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from gpuledger_torch import OverBudgetError, ResourceBudget, Resources
from gpuledger_torch._adaptive import budget as budget_module
from tests.torch_helpers.processes import wait_for


@pytest.fixture
def budget():
    gc.freeze()  # so that each collection has little to look at
    return ResourceBudget(1000, compute=10, initial_share=1)


def test_it_predicts_from_the_given_rate_and_then_from_the_nearest_measurements():
    budget = ResourceBudget(1000, per_item=Resources(10, 0.5))
    assert budget.predict(4) == Resources(40, 2)

    for size, mib in [(1, 100), (30, 150), (32, 192), (34, 170)]:
        budget.observe(size, memory_mib=mib)
    assert budget.predict(40) == Resources(240, 20)
    assert budget.predict(1) == Resources(100, 0.5)


@pytest.mark.parametrize("need", [Resources(600, 0), Resources(0, 6)])
def test_what_is_reserved_is_not_granted_again_until_it_is_released(budget, need):
    with budget.reserve(need) as first:
        assert budget.share_of(need) == pytest.approx(4 / 6)
        with pytest.raises(TimeoutError, match="No room came"):
            budget.reserve(need, timeout=0)

    with budget.reserve(need, timeout=0):
        first.release()
        assert budget.share_of(need) < 1
    assert budget.available == Resources(1000, 10)


def test_ten_tenths_fit():
    budget = ResourceBudget(1, initial_share=1)
    held = [budget.reserve(Resources(0.1, 0.1), timeout=0) for _ in range(10)]
    assert all(reservation.renew() for reservation in held)


def test_a_need_beyond_the_allowance_goes_alone_and_nothing_passes_the_budget():
    budget = ResourceBudget(1000, compute=10)
    with budget.reserve(Resources(900, 50), timeout=0) as alone:
        assert alone.granted == Resources(900, 10)
        with pytest.raises(TimeoutError):
            budget.reserve(Resources(1), timeout=0)
    with pytest.raises(OverBudgetError, match="1001 MiB is more than the whole budget"):
        budget.reserve(Resources(1001), timeout=None)


def test_a_large_need_that_waits_is_not_overtaken_by_small_ones(budget):
    with ThreadPoolExecutor() as threads, budget.reserve(Resources(500)):
        large = threads.submit(budget.reserve, Resources(900))
        wait_for(lambda: budget._waiting)
        with pytest.raises(TimeoutError, match="Waiting ahead: 1"):
            budget.reserve(Resources(1), timeout=0)

    assert large.result().granted == Resources(900)


def test_a_dropped_reservation_is_reclaimed_even_from_a_cycle(budget, caplog):
    budget.reserve(Resources(600))
    cycle = [budget.reserve(Resources(700), timeout=0)]
    cycle.append(cycle)
    del cycle

    with budget.reserve(Resources(800), timeout=0):
        assert budget.available.memory_mib == 200
    assert caplog.text.count("never released") == 2


def test_a_lease_reclaims_the_forgotten_but_never_the_slow(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(budget_module, "time", clock)
    leased, plain = (ResourceBudget(2000, lease_seconds=lease) for lease in (60, None))
    forgotten, renewed, unlimited = (
        budget.reserve(Resources(mib)) for budget, mib in [(leased, 1), (leased, 10), (plain, 5)]
    )

    with leased.reserve(Resources(100)):
        for clock.now in (50, 100, 150):
            assert renewed.renew()
        assert leased.available.memory_mib == 1000 - 110
        assert not forgotten.renew()
        forgotten.release()
        assert leased.available.memory_mib == 1000 - 110
    assert plain.available.memory_mib == 1000 - unlimited.granted.memory_mib
    with pytest.raises(RuntimeError, match="reclaimed"), forgotten:
        pass


@pytest.mark.parametrize(
    ("quality", "times", "memory_mib", "compute"),
    [
        (0.79, 1, 600, 5.75),
        (0.8, 1, 500, 5),
        (0.95, 1, 500, 5),
        (0.96, 1, 450, 5),
        (0, 200, 1000, 10),
        (1, 200, 100, 5),
    ],
)
def test_feedback_moves_the_allowance_between_a_floor_and_the_budget(
    quality, times, memory_mib, compute
):
    budget = ResourceBudget(1000, compute=10)
    for _ in range(times):
        budget.record(quality)
    with pytest.warns(RuntimeWarning, match="NaN"):
        budget.record(math.nan)

    assert vars(budget.allowance) == pytest.approx({"memory_mib": memory_mib, "compute": compute})


def test_poor_quality_lets_in_one_that_was_waiting():
    budget = ResourceBudget(1000)
    with ThreadPoolExecutor() as threads, budget.reserve(Resources(300)):
        waiting = threads.submit(budget.reserve, Resources(300))
        wait_for(lambda: budget._waiting)
        budget.record(0.5)
        assert waiting.result().renew()
