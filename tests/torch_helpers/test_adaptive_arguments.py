"""The plan is read, and bad input to any adaptive helper is named."""

import dataclasses
import json
import math

import pytest
import torch

from gpuledger_torch import (
    AdaptiveBatchSize,
    ExpertPool,
    Plan,
    QualityRouter,
    QueueReporter,
    ResourceBudget,
    Resources,
)


def test_the_plan_is_read_whole_and_later_keys_are_passed_over(monkeypatch):
    given = {
        "kind": "inference",
        "priority": "low",
        "priority_score": 0.3,
        "load": 1,
        "pool": "Ampere",
        "use_spot": True,
        "inference_mode": "lightweight",
        "total_samples": 100,
        "batch_size": 5,
        "batch_requests": True,
        "reduce_search_depth": True,
        "light_output_checks": True,
    }
    monkeypatch.setenv("GPULEDGER_PLAN", json.dumps(given | {"later": [1]}))

    assert dataclasses.asdict(Plan.read()) == given
    with pytest.raises(dataclasses.FrozenInstanceError):
        Plan.read().load = 0


def test_without_a_plan_nothing_is_cut_and_the_load_is_unknown(monkeypatch):
    monkeypatch.delenv("GPULEDGER_PLAN", raising=False)
    plan = Plan.read()
    assert (plan.inference_mode, plan.batch_size, plan.load) == ("full", None, None)
    assert not plan.reduce_search_depth
    assert not plan.light_output_checks


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{'kind': 1}", "is not JSON"),
        ("[]", "must be a JSON object"),
        ('{"inference_mode": "fast"}', "must be full, standard or lightweight, not 'fast'"),
        ('{"batch_size": 0}', "batch_size must be a whole number from 1"),
        ('{"batch_size": true}', "batch_size must be"),
        ('{"use_spot": "false"}', "use_spot must be true or false"),
        ('{"priority_score": NaN}', "priority_score must be"),
        ('{"load": Infinity}', "load must be"),
    ],
)
def test_a_malformed_plan_is_refused_with_the_cause(monkeypatch, text, message):
    monkeypatch.setenv("GPULEDGER_PLAN", text)
    with pytest.raises(ValueError, match=f"^GPULEDGER_PLAN .*{message}"):
        Plan.read()


ONE = {"a": 0.5}
MISTAKES = {
    "size must be at most max_size": lambda: AdaptiveBatchSize(33),
    "size must be at least 2": lambda: AdaptiveBatchSize(1, min_size=2),
    "max_size must be at least 5": lambda: AdaptiveBatchSize(min_size=5, max_size=4),
    "size must be a whole number": lambda: AdaptiveBatchSize(2.5),
    "work must be a function": lambda: AdaptiveBatchSize().map([1], len),
    "quality must be from 0 to 1, not 85": lambda: AdaptiveBatchSize().record(85),
    "quality must be a number, not '1'": lambda: AdaptiveBatchSize().record("1"),
    "quality must be a number, not tensor": lambda: AdaptiveBatchSize().record(torch.ones(2)),
    "name must be text of 1 to 80": lambda: AdaptiveBatchSize(name="x" * 81),
    "memory_mib must be finite and above 0": lambda: ResourceBudget(math.nan),
    "compute must be finite and at least 0": lambda: Resources(1, -1),
    "quality_threshold must be from 0 to 1": lambda: ResourceBudget(1, 1, 80),
    "min_share must be at most initial_share": lambda: ResourceBudget(1, min_share=0.6),
    "min_share must be finite and above 0": lambda: ResourceBudget(1, min_share=0),
    "need must be a Resources": lambda: ResourceBudget(1).reserve(5),
    "timeout must be": lambda: ResourceBudget(1).reserve(Resources(), timeout=-1),
    "Nothing to predict from": lambda: ResourceBudget(1).predict(1),
    "loader must be a function": lambda: ExpertPool({}),
    "max_experts must be at least 1": lambda: ExpertPool(str, max_experts=0),
    "idle_seconds must be": lambda: ExpertPool(str, idle_seconds=0),
    "The size of 'a' must be": lambda: ExpertPool(str, sizes_mib={"a": -1}),
    "at least one expert": lambda: QualityRouter({}),
    "specialities must map": lambda: QualityRouter(["a"]),
    "The speciality of 'a' must be from 0 to 1": lambda: QualityRouter({"a": 2}),
    "already an expert named 'a'": lambda: QualityRouter(ONE).add("a", 1),
    "no expert named 'b'": lambda: QualityRouter(ONE).record("b", 1),
    "either tokens or complexity": lambda: QualityRouter(ONE).route(),
    "not a batch of them": lambda: QualityRouter(ONE).route([[1], [2]]),
    "tokens must be a list": lambda: QualityRouter(ONE).route({"input_ids": [1]}),
    "complexity must be from 0 to 1": lambda: QualityRouter(ONE).route(complexity=math.nan),
    "read_depth must be a function": lambda: QueueReporter(3),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_argument_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
