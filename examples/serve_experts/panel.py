"""Puts questions to the experts. This is where the plan and the four helpers meet."""

from __future__ import annotations

import logging
import time
from statistics import fmean

from reader import MAX_PROMPT_TOKENS, Answer, Question, Reader, words

from gpuledger_torch import (
    AdaptiveBatchSize,
    ExpertPool,
    Plan,
    QualityRouter,
    ResourceBudget,
    Resources,
)

log = logging.getLogger("serve")

EXPERTS_BY_MODE = {"full": 4, "standard": 2, "lightweight": 1}
BEAMS = 3
# A rough allowance for one word in one beam of a base-sized model. Seconds are measured as it runs.
PER_WORD = Resources(memory_mib=0.25, compute=0.002)


class Panel:
    def __init__(
        self, models: list[str], pool: ExpertPool[Reader], plan: Plan, *, mib: float, seconds: float
    ) -> None:
        """`models` go from the weakest to the strongest. `mib` and `seconds` are for batches."""
        self.plan, self.pool = plan, pool
        self.beams = 1 if plan.reduce_search_depth else BEAMS
        self.most_experts = min(EXPERTS_BY_MODE[plan.inference_mode], len(models))
        # In prose, from a half to nine tenths of the words are distinct.
        step = 0.4 / max(len(models) - 1, 1)
        specialities = {name: 0.5 + index * step for index, name in enumerate(models)}
        self.router = QualityRouter(specialities, max_experts=self.most_experts)
        self.budget = ResourceBudget(mib, compute=seconds, per_item=PER_WORD)
        self.batches = AdaptiveBatchSize(plan.batch_size, max_size=plan.batch_size or 32)

    def ask(self, questions: list[Question]) -> dict[Question, list[Answer]]:
        """Each question's answers, best first. It has none if all its experts failed."""
        answers: dict[Question, list[Answer]] = {question: [] for question in questions}
        # How much of a batch for every expert the budget allows decides how many are asked.
        need = self.budget.predict(self._size(questions[: self.batches.size]) * self.most_experts)
        resources = self.budget.share_of(need)
        shares: dict[str, list[Question]] = {}
        for question in answers:
            for name in self.router.route(words(question.prompt), resources=resources):
                shares.setdefault(name, []).append(question)

        # Those in memory go first, before a load evicts them.
        for name in sorted(shares, key=lambda name: name not in self.pool.loaded):
            try:
                self._consult(name, shares[name], answers)
            except Exception:
                log.exception("The expert %s failed", name)
                self.router.record(name, 0)
        return {
            question: sorted(found, key=lambda answer: -answer.quality)
            for question, found in answers.items()
        }

    def _consult(
        self, name: str, questions: list[Question], answers: dict[Question, list[Answer]]
    ) -> None:
        def work(batch: list[Question]) -> list[Answer]:
            size, check = self._size(batch), not self.plan.light_output_checks
            with self.pool.use(name) as loan, self.budget.reserve(self.budget.predict(size)):
                began = time.monotonic()
                found = loan.expert.answer(batch, beams=self.beams, check=check)
                self.budget.observe(size, compute=time.monotonic() - began)
            return found

        for batch, found in self.batches.map(work, questions):
            for question, answer in zip(batch, found, strict=True):
                answers[question].append(answer)
                self.router.record(name, answer.quality)
            quality = fmean(answer.quality for answer in found)
            self.batches.record(quality)
            self.budget.record(quality)

    def _size(self, batch: list[Question]) -> int:
        """In words, with each question padded to the longest, in every beam."""
        longest = max(len(words(question.prompt)) for question in batch)
        return min(longest, MAX_PROMPT_TOKENS) * len(batch) * self.beams
