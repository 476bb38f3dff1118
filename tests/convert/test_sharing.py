"""The stages that threads share: their results, and that they do share them."""

import threading
import weakref

import numpy as np
import pytest
import torch

import spec_reader
from ktconvert.mixing import Outputs, add_outputs
from ktconvert.quantize.hessian import error_model, second_moments
from ktconvert.workers import Workers, torch_workers
from ktformats.storage import Storage

PATIENCE = 60  # Only a failure waits so long.


def test_idle_threads_help_a_lone_task():
    everyone = threading.Barrier(3, timeout=PATIENCE)

    def square(number):
        everyone.wait()
        return number**2

    with Workers(3) as workers:
        [squares] = workers.map(lambda _: list(workers.map(square, range(3))), [None])
    assert squares == [0, 1, 4]


def test_a_task_with_no_help_does_its_own_parts_and_lets_go_of_their_arrays():
    def task(_):
        rows = np.arange(5)
        assert list(workers.map(rows.item, range(5))) == [0, 1, 2, 3, 4]
        watched = weakref.ref(rows)
        del rows
        return watched() is None

    with Workers(1) as workers:
        assert list(workers.map(task, range(2))) == [True, True]


def test_a_helpers_error_reaches_the_caller():
    both = threading.Barrier(2, timeout=PATIENCE)

    def part(divisor):
        both.wait()
        return 1 / divisor

    with Workers(2) as workers, pytest.raises(ZeroDivisionError):
        workers.run(lambda _: workers.run(part, [1, 0]), [None])


def test_a_hessian_of_many_tiles_and_its_factor_are_right_on_any_number_of_threads():
    """The width is padded, and neither it nor the samples fill their last tile."""
    rng, width = np.random.default_rng(0), 1100
    x = rng.standard_normal((2100, width), np.float32)
    x += x[:, :1] * np.linspace(0, 1, width, dtype=np.float32)
    storage, results = Storage.usual((16, width), "int4"), []
    for threads in 1, 3:
        with torch_workers(threads) as workers:
            hessian, _ = second_moments(x, spread=workers.map)
            errors = error_model(hessian, storage, workers.map)
        results.append([hessian.numpy(), errors.feedback, errors.importance])
    assert all(map(np.array_equal, *results))

    hessian, feedback, importance = results[0]
    exact = x.T.astype(np.float64) @ x
    exact /= exact.diagonal().mean()
    np.testing.assert_allclose(hessian, exact, atol=1e-5)
    turned = np.pad(exact, (0, len(feedback) - width))
    for _ in range(2):
        turned = spec_reader.turn(turned, storage.rotation).T
    damped = turned + 0.06 * np.eye(len(turned))
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    np.testing.assert_allclose(importance, upper.diagonal() ** 2, rtol=1e-4)
    np.testing.assert_allclose(feedback, (upper / upper.diagonal()).T, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("tokens", [1, 37, 20_000])
def test_each_tokens_outputs_are_added_in_the_order_of_the_experts(tokens):
    rng, expected, experts = np.random.default_rng(0), np.zeros((tokens, 3), np.float32), []
    for share in 0.5, 0, 1, 0.1, 0.9:
        own = np.flatnonzero(rng.random(tokens) < share)
        rows = rng.standard_normal((len(own), 3), np.float32)
        expected[own] += rows
        experts.append(Outputs(own, torch.from_numpy(rows).__getitem__))
    with torch_workers(3) as workers:
        add_outputs(found := torch.zeros(tokens, 3), experts, workers)
    assert np.array_equal(found, expected)
