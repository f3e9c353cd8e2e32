"""Which experts an input goes to."""

import math
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuledger_torch import QualityRouter

SIX = {"a": 0.0, "b": 0.2, "c": 0.4, "d": 0.6, "e": 0.8, "f": 1.0}


def settled(specialities=SIX, **options):
    router = QualityRouter(specialities, **options)
    for name in specialities:
        router.record(name, 1)
    return router


def rate(router, name, quality, times):
    for _ in range(times):
        router.record(name, quality)


def test_experts_are_ranked_by_fit_times_quality():
    router = settled()
    assert router.route(complexity=1) == ["f", "e", "d", "c"]
    assert router.route(complexity=0.72) == ["e", "d", "f"]

    router.record("e", 0)
    assert router.qualities["e"] == pytest.approx(0.9)
    assert router.route(complexity=0.72) == ["d", "e", "f"]


def test_simple_inputs_and_short_resources_get_fewer():
    router = settled()
    levels = [0, 0.25, 0.26, 0.5, 0.75, 1]
    assert [len(router.route(complexity=level)) for level in levels] == [1, 1, 2, 2, 3, 4]
    assert [len(router.route(complexity=1, resources=s)) for s in levels] == [1, 1, 2, 2, 3, 4]


@pytest.mark.parametrize(
    "tokens",
    [
        [7, 7, 7, 7, 8],
        "ho ho ho ho hum",
        torch.tensor([[7, 7, 7, 7, 8]]),
        torch.tensor([7, 7, 7, 7, 8]).numpy(),
        list(torch.tensor([7, 7, 7, 7, 8])),
    ],
)
def test_complexity_is_distinct_over_total_tokens(tokens):
    assert settled().route(tokens)[0] == "c"


@pytest.mark.parametrize("tokens", [[], "", torch.empty(0)])
def test_an_empty_input_is_the_simplest(tokens):
    assert settled().route(tokens) == ["a"]


def test_those_under_the_threshold_are_passed_over_but_the_best_stays_if_all_are():
    router = settled({"a": 1, "b": 0.9})
    rate(router, "a", 0, 3)
    assert router.route(complexity=1) == ["b"]

    rate(router, "b", 0, 9)
    assert router.route(complexity=1) == ["a"]


def test_new_experts_are_tried_however_badly_they_fit_but_not_again_and_again():
    router = QualityRouter(SIX)
    assert [router.route(complexity=0)[0] for _ in range(8)] == list("abcdefaa")

    router.add("g", 1)
    assert router.qualities["g"] is None
    assert [router.route(complexity=0.25) for _ in range(2)] == [["g"], ["b"]]


def test_one_that_has_recovered_returns_and_those_still_bad_get_only_rare_trials():
    router = settled({"mended": 0.5, "steady": 0.7, "bad": 0.5, "worse": 0.5}, max_experts=1)
    for name in ("mended", "bad", "worse"):
        rate(router, name, 0, 40)

    picks = []
    for _ in range(300):
        [name] = router.route(complexity=0.5)
        router.record(name, {"mended": 0.95, "steady": 0.9}.get(name, 0.1))
        picks.append(name)

    assert picks[:49] == ["steady"] * 49
    assert Counter(picks[100:]) == {"mended": 196, "bad": 2, "worse": 2}


def test_nan_leaves_the_average_alone():
    router = settled()
    with pytest.warns(RuntimeWarning, match="NaN"):
        router.record("a", math.nan)
    assert router.qualities["a"] == 1


shares = st.floats(0, 1)


@settings(max_examples=40)
@given(st.lists(shares, min_size=1, max_size=6), st.lists(st.tuples(shares, shares, shares)))
def test_it_always_gives_one_to_four_different_experts(specialities, inputs):
    router = QualityRouter({str(n): each for n, each in enumerate(specialities)}, retry_every=2)
    for complexity, resources, quality in inputs:
        names = router.route(complexity=complexity, resources=resources)
        assert 1 <= len(names) == len(set(names)) <= 4
        rate(router, names[0], quality, 3)
