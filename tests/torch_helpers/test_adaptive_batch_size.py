"""The batch size follows quality, and survives running out of memory."""

import gc
import math
import weakref

import pytest
import torch

from gpuledger_torch import AdaptiveBatchSize
from gpuledger_torch._adaptive import memory


@pytest.fixture(autouse=True)
def _few_objects():
    gc.freeze()  # so that each collection has little to look at


def feed(batches, *runs):
    for count, quality in runs:
        for _ in range(count):
            batches.record(quality)
    return batches.size


def fitting(limit, tried=None):
    def work(batch):
        if tried is not None:
            tried.append(len(batch))
        if len(batch) > limit:
            batch.clear()  # what the work does to its list must not cost the items
            torch.empty(2**60, dtype=torch.uint8)
        return [-item for item in batch]

    return work


@pytest.mark.parametrize(
    ("size", "before", "after", "expected"),
    [
        (1, 0.5, 0.556, 2),
        (20, 0.5, 0.556, 22),
        (31, 0.5, 0.556, 32),
        (20, 0.556, 0.5, 18),
        (2, 0.556, 0.5, 1),
        (1, 0.556, 0.5, 1),
        (20, 0.5, 0.55, 20),
        (20, 0.55, 0.5, 20),
    ],
)
def test_a_change_of_over_five_hundredths_moves_it_a_tenth(size, before, after, expected):
    batches = AdaptiveBatchSize(size)

    assert feed(batches, (10, before), (9, after)) == size
    assert feed(batches, (1, after)) == expected


def test_one_rise_counts_once_and_the_next_window_judges_the_new_size():
    assert feed(AdaptiveBatchSize(8), (10, 0.5), (60, 0.9)) == 9
    assert feed(AdaptiveBatchSize(8), (10, 0.5), (10, 0.9), (9, 0.1)) == 9
    assert feed(AdaptiveBatchSize(8), (10, 0.5), (10, 0.9), (10, 0.1)) == 8


def test_nan_is_no_part_of_a_window():
    batches = AdaptiveBatchSize(8)
    with pytest.warns(RuntimeWarning, match="NaN"):
        assert feed(batches, (10, 0.5), (9, torch.tensor([0.9])), (5, math.nan)) == 8
    assert feed(batches, (1, 0.9)) == 9


def test_out_of_memory_halves_it_and_every_item_is_done_once_in_order():
    batches, tried = AdaptiveBatchSize(16), []

    done = list(batches.map(fitting(5, tried), iter(range(22))))

    assert tried == [16, 8, 4, 4, 4, 4, 4, 2]
    assert [item for batch, _ in done for item in batch] == list(range(22))
    assert [value for _, result in done for value in result] == [-item for item in range(22)]
    assert list(batches.map(fitting(0), [])) == []


def test_a_short_batch_that_fails_is_itself_halved():
    tried = []
    list(AdaptiveBatchSize(32).map(fitting(3, tried), range(6)))
    assert tried == [6, 3, 3]


def test_at_the_minimum_the_error_is_raised_after_the_finished_batches():
    def work(batch):
        if 5 in batch:
            raise MemoryError("too long")

    batches, done = AdaptiveBatchSize(4, min_size=2), []
    with pytest.raises(MemoryError, match="too long"):
        done.extend(batch for batch, _ in batches.map(work, range(12)))

    assert (done, batches.size) == ([[0, 1, 2, 3]], 2)


def test_other_errors_are_raised_at_once_and_change_nothing():
    batches = AdaptiveBatchSize(4)
    with pytest.raises(RuntimeError, match="size of tensor"):
        list(batches.map(lambda batch: torch.ones(2) + torch.ones(3), range(8)))
    assert batches.size == 4


def test_the_failed_batchs_tensors_are_gone_before_the_retry_even_if_its_error_is_kept():
    tensors, errors = [], []

    def work(batch):
        assert [tensor() for tensor in tensors] == [None] * len(tensors)
        cycle = [torch.ones(10)]
        cycle.append(cycle)
        if len(batch) > 1:
            tensors.append(weakref.ref(cycle[0]))
            errors.append(MemoryError())
            raise errors[-1]

    assert len(list(AdaptiveBatchSize(4).map(work, range(4)))) == 4
    assert len(tensors) == 2


def test_after_a_shortage_it_climbs_back_only_as_full_batches_prove_that_they_fit():
    batches = AdaptiveBatchSize(6)
    list(batches.map(fitting(5), range(6)))

    assert feed(batches, (10, 0.1), (10, 0.5), (10, 0.9)) == 3
    for _ in range(100):
        list(batches.map(len, [0]))
    sizes = [size for _, size in batches.map(len, range(48 * 3 + 50 * 4 + 50 * 5 + 200 * 6))]
    assert sizes == [3] * 48 + [4] * 50 + [5] * 50 + [6] * 200


def test_cudas_errors_and_wrapped_ones_are_known():
    wrapped = ValueError("The pipeline failed")
    wrapped.__cause__ = torch.cuda.OutOfMemoryError()
    known = [
        wrapped,
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ]
    assert all(map(memory.is_out_of_memory, known))
    assert not memory.is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))
    assert not memory.is_out_of_memory(KeyError("out of memory"))
