"""The exact search, against brute force."""

import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from sparkfeat import SparkfeatError
from sparkfeat.torch import top_k as module
from sparkfeat.torch.top_k import top_k


def brute_force(queries, items, k, excluded=None):
    scores = np.full((len(queries), len(items) + k), -np.inf)
    scores[:, : len(items)] = queries.astype(np.float64) @ items.astype(np.float64).T
    if excluded is not None:
        scores[excluded] = -np.inf
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    best = np.take_along_axis(scores, order, 1)
    return np.where(best == -np.inf, -1, order), best


def whole_numbers(random, rows, width, limit):
    """Vectors whose dot products are exact in float32, and often equal."""
    vectors = random.integers(-limit, limit + 1, (rows, width)).astype(np.float32)
    vectors.flags.writeable = False
    return vectors


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("small_buffers", [False, True])
def test_it_gives_what_sorting_every_score_gives(small_buffers, threads, monkeypatch):
    if small_buffers:  # So that small inputs take several blocks, tiles and spans
        sizes = {"_QUERIES": 16, "_TILE": 2**11, "_MAXIMA": 2**11, "_GATHERED": 2**8, "_THREAD_FLOATS": 16}
        for name, size in sizes.items():
            monkeypatch.setattr(module, name, size)
    for seed in range(100):
        random = np.random.default_rng(seed)
        count, size = random.choice([0, 1, 2, 7, 40]), random.choice([0, 1, 5, 64, 333, 4099])
        k, width, limit = random.choice([1, 2, 10, 70, 400]), random.choice([1, 3, 16]), random.choice([0, 1, 50])
        queries, items = whole_numbers(random, count, width, limit), whole_numbers(random, size, width, limit)
        pairs = int(count * size * random.choice([0, 0.01, 1, 5]))
        excluded = random.integers(0, max(count, 1), pairs), random.integers(0, max(size, 1), pairs)

        indices, scores = top_k(queries, items, k, excluded)

        expected_indices, expected_scores = brute_force(queries, items, k, excluded)
        assert (indices.dtype, scores.dtype) == (np.int64, np.float32)
        np.testing.assert_array_equal(indices, expected_indices, f"seed {seed}")
        np.testing.assert_array_equal(scores, expected_scores, f"seed {seed}")


@pytest.mark.parametrize("count", [1, 2, 17, 140])
@pytest.mark.parametrize("size", [7, 1003, 20_011])
def test_items_with_the_same_vector_come_in_order_whatever_the_rounding(count, size):
    random = np.random.default_rng(count)
    for width in (5, 64, 100):
        items = np.tile(random.standard_normal(width, np.float32), (size, 1))
        indices, _ = top_k(random.standard_normal((count, width), np.float32), items, 5)
        assert indices.tolist() == [[0, 1, 2, 3, 4]] * count


def test_twins_come_in_order_where_the_product_rounds_them_differently():
    """OpenBLAS's kernel for AVX2 does that. It is chosen when NumPy is imported."""
    program = f"import runpy; runpy.run_path({__file__!r})['check_twins']()"
    kernel = {"OPENBLAS_CORETYPE": "Haswell"} if torch.backends.cpu.get_cpu_capability().startswith("AVX") else {}
    subprocess.run([sys.executable, "-c", program], env=os.environ | kernel, check=True)


def check_twins():
    for seed, (distinct, k) in enumerate([(1, 5), (3, 1), (40, 10), (40, 100), (900, 7)]):
        random = np.random.default_rng(seed)
        vectors, queries = (
            random.standard_normal((distinct, 64), np.float32),
            random.standard_normal((50, 64), np.float32),
        )
        choices = random.integers(0, distinct, 3000)
        excluded = random.integers(0, 50, 20_000), random.integers(0, 3000, 20_000)
        scores = (queries.astype(np.float64) @ vectors.T)[:, choices]
        scores[excluded] = -np.inf
        indices, _ = top_k(queries, vectors[choices], k, excluded)
        np.testing.assert_array_equal(indices, np.argsort(-scores, axis=1, kind="stable")[:, :k])


def test_memory_holds_neither_all_scores_nor_a_copy_of_the_items():
    items = np.broadcast_to(np.ones(64, np.float32), (1_000_000, 64))  # 256 MB, if it were copied
    excluded = np.zeros(50_000, np.int64), np.arange(50_000)
    tracemalloc.start()
    indices, _ = top_k(np.ones((2, 64), np.float32), items, 2, excluded)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert indices.tolist() == [[50_000, 50_001], [0, 1]]
    assert peak < 100e6


def test_threads_search_at_once():
    random = np.random.default_rng(0)
    items = whole_numbers(random, 3000, 8, 50)
    requests = [whole_numbers(random, 20, 8, 50) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda queries: top_k(queries, items, 10)[0], requests))
    for queries, indices in zip(requests, results, strict=True):
        np.testing.assert_array_equal(indices, brute_force(queries, items, 10)[0])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_not_finite_is_refused(value):
    items = np.ones((1000, 2), np.float32)
    items[777, 0] = value
    with pytest.raises(SparkfeatError, match="not a finite number"):
        top_k(np.ones((3, 2), np.float32), items, 1)
