"""The arrays that make up `Moments`: the one statistic that pools."""

from jax import Array

from jaxridge._core.pytrees import pytree
from jaxridge._data.root import Root
from jaxridge._data.rows import gap
from jaxridge._linalg.products import matmul


@pytree
class MomentArrays:
    count: Array
    centre_x: Array  # (2, p)
    centre_y: Array  # (2, q)
    root: Root
    noise_var: Array  # shaped like one row of y

    def about(self, centre_x: Array, centre_y: Array, right: Array | None = None) -> Root:
        """Second moments of x, or of rightᵀx, about these centres. The last row holds the means."""
        x, y = gap(self.centre_x, centre_x), gap(self.centre_y, centre_y)
        if right is None:
            return self.root.dense().with_row(x, y)
        return self.root.in_basis(right).with_row(matmul(x, right), y)
