"""The solver calls that other devices would make, read from lowered code without the device."""

import re

import jax
import numpy as np
import pytest

import jaxridge as ridge
from jaxridge._linalg import lapack


def lowered(fn, platform, *shapes):
    arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    return jax.jit(fn).trace(*arrays).lower(lowering_platforms=(platform,)).as_text()


def solver_calls(text):
    """The name of each custom call, and the last two axes of its first operand."""
    found = re.findall(r"custom_call @(\w+)\(.*: \(tensor<(?:\d+x)*?(\d+)x(\d+)xf(?:32|64)>", text)
    return [(name, int(rows), int(columns)) for name, rows, columns in found]


@pytest.mark.parametrize("factor", [lapack.qr, lapack.qr_triangle])
@pytest.mark.parametrize("shape", [(128, 3), (129, 64), (255, 1), (1000, 21), (5000, 50)])
def test_a_gpu_gets_blocks_that_it_can_batch(factor, shape):
    calls = solver_calls(lowered(jax.vmap(factor), "cuda", (7, *shape)))
    assert calls and max(rows for _, rows, _ in calls) <= 128


@pytest.mark.parametrize("shape", [(129, 64), (700, 9)])
def test_the_blocks_of_a_gpu_factor_the_matrix(shape):
    A = np.random.default_rng(0).normal(size=shape).astype("float32")
    Q, R = map(np.asarray, jax.jit(lambda A: lapack._qr_by_blocks(A, True))(A))
    triangle = jax.jit(lambda A: lapack._triangle_by_blocks(A, True))(A)
    np.testing.assert_allclose(Q @ R, A, atol=1e-5)
    np.testing.assert_allclose(Q.T @ Q, np.eye(shape[1]), atol=1e-5)
    np.testing.assert_allclose(np.abs(triangle), np.abs(np.linalg.qr(A, mode="r")), atol=1e-4)


def fits(X, y):
    return ridge.fit(X, y, 0.1).coef, ridge.loo(X, y, 0.1)


@pytest.mark.slow
def test_a_gpu_takes_its_batched_svd():
    text = lowered(jax.vmap(fits), "cuda", (7, 300, 30), (7, 300))
    assert {name for name, *_ in solver_calls(text) if "svd" in name} == {"cusolver_gesvdj_ffi"}


@pytest.mark.parametrize("shape", [(300, 30), (30, 40)])
def test_fits_lower_for_a_tpu(shape):
    assert "lapack" not in lowered(fits, "tpu", shape, shape[:1])


def test_repeated_rows_do_not_underflow(x64):
    for share in 1 / np.arange(201, 212):
        A = np.eye(200)[np.repeat([1, 2], [200, 800])] - share
        Q, R = lapack.qr(A)
        np.testing.assert_allclose(Q @ R, A, atol=1e-12)
