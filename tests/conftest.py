import jax
import numpy as np
import pytest


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Each precision, under the x64 flag that goes with it."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param
