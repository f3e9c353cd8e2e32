from datetime import UTC, datetime
from itertools import pairwise

import pytest

from core.periods import DAY, to_seconds
from simulator import company, faults, notices, seed
from simulator.world import World, state_of

NOW = datetime(2026, 11, 10, 10, tzinfo=UTC)
START = to_seconds(NOW)


def plan(number, gpus=100):
    machines = company.build(gpus, NOW, number)
    return machines, faults.plan(machines, NOW, number), [notices.for_queue(m) for m in machines]


def test_the_same_seed_gives_the_same_plan_and_another_seed_does_not():
    assert plan(1) == plan(1)
    assert all(one != other for one, other in zip(plan(1), plan(2), strict=True))


@pytest.mark.parametrize("gpus", [100, 1000])
def test_interruptions_recur_but_a_countdown_is_up_less_than_a_fifth_of_the_time(gpus):
    reclaims = [machine.reclaim for machine in company.build(gpus, NOW) if machine.reclaim]
    warned = [reclaim for reclaim in reclaims if reclaim.warned_by and 0 < reclaim.at - START < DAY]
    assert 12 < len(warned) < DAY / 120 / 5


@pytest.mark.parametrize("building_s", [0, 20, 3600])
def test_the_first_countdown_begins_just_after_the_demo_opens_however_long_it_took_to_build(
    clock, building_s
):
    world, opening = World(company.build(100, NOW)), START + building_s

    def coming():
        return [m for m in world.machines() if m.schedule == "contested" and m.reclaim.at > START]

    with seed.countdown_held_back(world):
        clock.shift(building_s)
        assert [state_of(machine, opening) for machine in coming()[:2]] == ["running", ""]
    first, following, *_ = coming()
    assert notices.agent_warned_at(first) == opening + 10
    assert first.spans[0][0] < START
    assert following.spans[0][0] == first.terminated_at + 45 == opening + 175


def test_interruptions_come_with_both_warnings_with_one_and_with_none():
    past = [m.reclaim for m in company.build(100, NOW) if m.reclaim and m.reclaim.at < START]
    assert {reclaim.warned_by for reclaim in past} == {("event", "agent"), ("event",), ()}


def test_the_queue_repeats_some_events_and_reorders_some():
    queues = [[message.event for message in messages] for messages in plan(1)[2]]
    assert any(len(set(events)) < len(events) for events in queues)
    firsts = [list(dict.fromkeys(events)) for events in queues]
    assert any(one.time > after.time for events in firsts for one, after in pairwise(events))


def test_every_kind_of_fault_recurs_even_in_a_company_of_one_machine():
    (planned,) = plan(1, gpus=1)[1].values()
    kinds = {fault.kind for fault in planned if START < fault.start < START + DAY}
    assert kinds == {"xid", "ecc", "lost", "impossible", "frozen", "wrong_model"}
