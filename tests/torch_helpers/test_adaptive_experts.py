"""The expert pool keeps to its limits, under any number of threads, and really frees."""

import gc
import mmap
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from gpuledger_torch import ExpertPool, OverBudgetError
from gpuledger_torch._adaptive import experts, memory
from tests.support.patience import PATIENCE
from tests.torch_helpers.processes import wait_for


class Loader:
    """A name such as "a3" gives a module of 3 MiB, in a reference cycle."""

    def __init__(self):
        self.calls, self.gates, self.failing = [], {}, set()
        self.peak_mib = self.peak_count = 0
        self._weights = []
        self._lock = threading.Lock()

    def __call__(self, name):
        self.calls.append(name)
        if name in self.gates:
            assert self.gates[name].wait(PATIENCE)
        if name in self.failing:
            raise OSError(f"{name} is damaged")
        model = nn.ParameterList([torch.empty(int(name[1:]) * 2**18)])
        model.cycle, model.name = [model], name
        with self._lock:
            self._weights.append((name, weakref.ref(model[0])))
            alive = self.alive()
            self.peak_count = max(self.peak_count, len(alive))
            self.peak_mib = max(self.peak_mib, sum(int(each[1:]) for each in alive))
        return model

    def alive(self):
        return sorted(name for name, weight in self._weights if weight() is not None)

    def hold(self, name):
        return self.gates.setdefault(name, threading.Event())


@pytest.fixture
def loader():
    gc.freeze()  # so that each collection has little to look at
    return Loader()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(experts, "time", clock)
    return clock


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as threads:
        yield threads


def use(pool, *names, **options):
    for name in names:
        with pool.use(name, **options) as loan:
            assert loan.expert.name == name


def users(pool, name):
    return getattr(pool._slots.get(name), "users", 0)


def test_the_least_used_goes_and_is_freed_before_the_next_load(loader):
    pool = ExpertPool(loader, max_experts=2)
    use(pool, "a1", "a1", "a1", "b1", "c1")

    assert loader.calls == ["a1", "b1", "c1"]
    assert loader.alive() == sorted(pool.loaded) == ["a1", "c1"]
    assert loader.peak_count == 2


def test_old_uses_fade(loader, clock):
    pool = ExpertPool(loader, max_experts=2, idle_seconds=None)
    use(pool, *["a1"] * 20)
    clock.now += 3600
    use(pool, "b1", "c1")
    assert loader.alive() == ["b1", "c1"]


def test_with_known_sizes_only_what_must_go_goes_and_the_budget_is_never_passed(loader):
    pool = ExpertPool(loader, memory_mib=10, sizes_mib={"a1": 1, "b4": 4, "c3": 3, "d6": 6})
    use(pool, "a1", "b4", "b4", "c3", "c3", "c3", "d6")

    assert pool.loaded == {"a1": 1, "c3": 3, "d6": 6}
    assert loader.peak_mib == 10


def test_a_new_expert_is_taken_to_be_like_the_largest_until_it_is_measured(loader):
    pool = ExpertPool(loader, memory_mib=10)
    use(pool, "a6", "b6")
    assert loader.peak_mib == 6

    with pool.use("b6"):
        use(pool, "c2", timeout=0)
    use(pool, "d9")
    assert pool.loaded == {"d9": 9}


@pytest.mark.parametrize("limit", [{"max_experts": 1}, {"memory_mib": 5}])
def test_one_in_use_stays_and_others_wait_for_it(loader, threads, limit):
    pool = ExpertPool(loader, **limit)
    with pool.use("a3"):
        with pytest.raises(TimeoutError, match=r"'b3'\. In use: 'a3'"):
            use(pool, "b3", timeout=0)
        assert loader.alive() == ["a3"]
        waiting = threads.submit(use, pool, "b3")

    waiting.result()
    assert loader.alive() == ["b3"]


def test_one_larger_than_the_budget_is_refused_and_loaded_at_most_once(loader):
    pool = ExpertPool(loader, memory_mib=5, sizes_mib={"c7": 7})
    use(pool, "a1")
    for name in ("b6", "b6", "c7"):
        with pytest.raises(OverBudgetError, match=f"'{name}' takes {name[1]} MiB"):
            use(pool, name)

    assert loader.calls == ["a1", "b6"]
    assert loader.alive() == ["a1"]


def test_requests_share_one_load_which_holds_up_no_other_expert(loader, threads):
    pool, gate = ExpertPool(loader), loader.hold("a1")
    requests = [threads.submit(use, pool, "a1", timeout=0) for _ in range(6)]
    wait_for(lambda: users(pool, "a1") == 6)

    use(pool, "b1")
    assert pool.loaded == {"b1": 1}
    gate.set()

    assert [request.result() for request in requests] == [None] * 6
    assert loader.calls == ["a1", "b1"]


def test_a_failed_load_fails_all_who_waited_and_leaves_its_room_for_a_retry(loader, threads):
    pool, gate = ExpertPool(loader, max_experts=1), loader.hold("a1")
    loader.failing.add("a1")
    requests = [threads.submit(use, pool, "a1") for _ in range(3)]
    wait_for(lambda: users(pool, "a1") == 3)
    gate.set()

    assert {str(request.exception()) for request in requests} == {"a1 is damaged"}
    assert (loader.calls, pool.loaded) == (["a1"], {})
    loader.failing.clear()
    use(pool, "b1", "a1", timeout=0)


def test_an_interrupted_load_and_a_failed_use_leave_their_room(loader):
    def load(name):
        if name == "stop":
            raise KeyboardInterrupt
        return loader(name)

    pool = ExpertPool(load, max_experts=1)
    with pytest.raises(KeyboardInterrupt):
        use(pool, "stop")
    with pytest.raises(KeyError), pool.use("a1", timeout=0):
        raise KeyError
    use(pool, "b1", timeout=0)


def test_a_loader_that_uses_its_own_pool_gets_an_error_rather_than_a_deadlock():
    pool = ExpertPool(lambda name: use(pool, "base"), max_experts=1)
    with pytest.raises(RuntimeError, match="cannot use its own pool"):
        use(pool, "adapter")


def test_many_threads_never_pass_either_limit(loader, threads):
    sizes = {"a1": 1, "b1": 1, "c2": 2, "d3": 3, "e4": 4, "f6": 6}
    pool = ExpertPool(loader, max_experts=3, memory_mib=7, sizes_mib=sizes)

    def work(seed):
        for name in random.Random(seed).choices(list(sizes), k=15):
            with pool.use(name) as loan:
                time.sleep(0)
                assert loan.expert.name == name

    list(threads.map(work, range(6)))
    assert len(loader.calls) > len(sizes)
    assert loader.peak_mib <= 7
    assert loader.peak_count <= 3


def test_the_long_idle_go_but_not_one_in_long_use(loader, clock):
    pool = ExpertPool(loader)
    use(pool, "a1")
    with pool.use("b1"):
        clock.now = 200
        use(pool, "c1")
        clock.now = 400
        assert pool.evict_idle() == ["a1"]

    assert pool.evict_idle() == []
    assert loader.alive() == ["b1", "c1"]


def test_idle_experts_go_with_no_further_request(loader):
    pool = ExpertPool(loader, idle_seconds=0.01)
    use(pool, "a1")
    wait_for(lambda: not loader.alive())
    assert pool.loaded == {}


def test_closing_frees_each_expert_once_it_is_done_with(loader):
    with ExpertPool(loader) as pool:
        use(pool, "a1")
        with pool.use("b1") as loan:
            pool.close()
            assert loader.alive() == ["b1"]
        assert loader.alive() == []

    with pytest.raises(RuntimeError, match="only inside"):
        loan.expert()
    with pytest.raises(RuntimeError, match="closed"):
        use(pool, "a1")


def test_an_eviction_frees_even_while_another_thread_is_collecting(loader, threads, monkeypatch):
    inside, leave = threading.Event(), threading.Event()

    class Slow:
        def __del__(self):
            inside.set()
            leave.wait(PATIENCE)

    def collect_slowly():
        garbage = Slow()
        garbage.cycle = garbage
        del garbage
        gc.collect()

    monkeypatch.setattr(
        memory, "time", SimpleNamespace(sleep=lambda s: (leave.set(), time.sleep(s)))
    )
    with ExpertPool(loader) as pool:
        use(pool, "a1")
        threads.submit(collect_slowly)
        assert inside.wait(PATIENCE)
    alive = loader.alive()
    leave.set()
    assert alive == []


def test_a_dropped_pool_frees_its_experts(loader):
    use(ExpertPool(loader), "a1")
    gc.collect()
    assert loader.alive() == []


def test_a_reference_that_defeats_an_eviction_is_warned_of(loader, caplog):
    with ExpertPool(loader, max_experts=1) as pool:
        with pool.use("a1") as loan:
            kept = loan.expert
        use(pool, "b1")

    assert caplog.messages == [
        f"The expert '{kept.name}' was evicted, but other code keeps it in memory."
    ]


def test_an_eviction_returns_the_memory_to_the_system(loader):
    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20

    neighbours = []

    def load(name):
        # Small blocks with survivors between them, which the C allocator would keep.
        blocks = [torch.ones(2**14) for _ in range(1600)]
        neighbours.extend(blocks[::40])
        return blocks

    with ExpertPool(load) as pool:
        with pool.use("a"):
            before = resident_mib()
        assert pool.loaded == {"a": 100}
    assert before - resident_mib() > 80


def test_size_counts_tied_weights_once_and_finds_models_inside_other_things():
    model = nn.Sequential(nn.Embedding(512, 512), nn.Linear(512, 512, bias=False))
    model[1].weight = model[0].weight
    model.register_buffer("table", torch.empty(2**20, dtype=torch.float16))

    assert memory.size_mib(model) == 3
    assert memory.size_mib((SimpleNamespace(model=model), {"view": model.table[:5]}, "x")) == 3
    assert memory.size_mib(torch.zeros(512, 512).to_sparse()) == 1


def test_one_without_tensors_needs_a_size_only_under_a_memory_budget():
    with ExpertPool(str.upper).use("a") as loan:
        assert loan.expert == "A"

    pool = ExpertPool(str.upper, memory_mib=5, sizes_mib={"a": 2})
    with pool.use("a"), pytest.raises(ValueError, match="add it to sizes_mib"), pool.use("b"):
        pass
    assert pool.loaded == {"a": 2}
