import jax
import numpy as np
import pytest
import scipy.linalg  # noqa: F401  (loads the LAPACK that JAX calls, so that it is limited too)
from threadpoolctl import threadpool_limits

# Test processes already fill the cores, and idle BLAS threads spin.
threadpool_limits(1)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Each precision, under the x64 flag that goes with it."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param
