"""Whether and how `blocks` serves a grid. It has no derivatives, and needs λ > 0 on the host.

The costs are nanoseconds on one CPU core, as in `plan`.
"""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxridge._linalg.chunks import even_size
from jaxridge._sweeps.kernels.plan import Plan

_WIDTHS = 8, 12, 16, 24, 32, 48
_WIDEST_WITHOUT_BORDERS = 64
_MOST_LANES, _MOST_WINDOWS, _MOST_NUMBERS = 128, 8, 2**24
# The ratio of the largest λ to the smallest that one reference serves, by the size of the type.
_SPAN = {4: 1e4, 8: 2e7}
# Blocks take longer to compile, so they need a job of this length.
_LEAST_JOB = 5e7


class Windows(NamedTuple):
    """The λ grid, in groups that share a reference."""

    references: np.ndarray  # (windows,)
    ratios: np.ndarray  # (windows, lanes): λ over its reference
    places: np.ndarray  # (L,): of each λ among the flattened ratios


class BlockPlan(NamedTuple):
    """Blocks of at most `width` columns, from `starts`."""

    plan: Plan
    lanes: int
    starts: tuple[int, ...]
    width: int
    # Each block is padded to the size of the next of these blocks.
    shapes: tuple[int, ...]
    # Whether each column of a block is evaluated, or only a checkpoint at its end.
    borders: bool

    def padded_size(self, block: int) -> tuple[int, int]:
        """How many rows its checkpoint decomposes, and how many columns it reaches."""
        start, end = (*self.starts, self.plan.columns)[block : block + 2]
        size, reach = (start, start + self.width) if self.borders else (end, end)
        return max(1, min(size, self.plan.rank)), min(reach, self.plan.columns)

    def test_rows(self, reach: int) -> int:
        """Far past the interpolation peak, a QR pays for itself by leaving fewer test rows."""
        spanned = self.plan.rank + self.width + self.plan.targets
        pays = self.borders and reach > 1.6 * spanned and self.lanes * self.width > 3 * spanned
        return spanned if pays else reach

    def block_of_each_p(self) -> np.ndarray:
        return np.searchsorted(self.starts, self.plan.ps) - 1

    def shape_of_each_block(self) -> np.ndarray:
        """An index into `shapes`, or one past its end for a block without a wanted p."""
        blocks = np.arange(len(self.starts))
        wanted = np.isin(blocks, self.block_of_each_p())
        return np.where(wanted, np.searchsorted(self.shapes, blocks), len(self.shapes))

    def _block_cost(self, block: int) -> float:
        size, reach = self.padded_size(block)
        m, b, q = min(reach, self.plan.rank), self.width, self.plan.targets
        r = self.test_rows(reach)
        checkpoint = 20_000 + 55 * size**2 + 0.06 * size**3 + m * r * (m + self.lanes * q) / 35
        products = (2 * m * r + b * (3 * m + r)) / 35
        cell = 0.25 * b * b + products + (m + r) * (1 + q) * (b / 25 + 0.7)
        rotating = reach * r * r / 9 * (r < reach)
        return checkpoint + rotating + self.borders * b * (self.lanes + 2) * cell

    def cost(self) -> float:
        """Of one draw and one reference."""
        m, P = self.plan.widest()[0], self.plan.columns
        costs = np.array([*map(self._block_cost, self.shapes), 0])
        absorbing = len(self.starts) * (15_000 + self.width * m * (m + P) / 10)
        return 1.5 * float(costs[self.shape_of_each_block()].sum() + absorbing)


def _windows(lams: np.ndarray) -> Windows | None:
    order = np.argsort(lams)
    for count in range(-(-len(lams) // _MOST_LANES), _MOST_WINDOWS + 1):
        groups = np.array_split(lams[order].astype(float), count)
        if all(x[-1] <= x[0] * _SPAN[lams.itemsize] for x in groups):
            break
    else:
        return None
    lanes = max(map(len, groups))
    padded = np.stack([np.pad(x, (0, lanes - len(x)), "edge") for x in groups])
    # Nearer the low end, since that is where a wrong digit is magnified most.
    references = padded[:, 0] ** 0.7 * padded[:, -1] ** 0.3
    places = np.concatenate([i * lanes + np.arange(len(x)) for i, x in enumerate(groups)])
    return Windows(
        references.astype(lams.dtype),
        (padded / references[:, None]).astype(lams.dtype),
        places[np.argsort(order)].astype(np.int32),
    )


@lru_cache(maxsize=64)
def _cheapest(plan: Plan, lanes: int, single: bool) -> BlockPlan:
    options = []
    # Past the interpolation peak a running sum cancels, so a block starts there.
    edges = sorted({0, plan.widest()[0], plan.columns})
    # Even so, single precision would keep only three digits near the peak.
    widths = () if single and plan.columns >= plan.rank else _WIDTHS
    layouts = [(pairwise(edges), most, True) for most in widths]
    layouts.append((pairwise((0, *plan.sizes)), _WIDEST_WITHOUT_BORDERS, False))
    for spans, most, borders in layouts:
        starts = [x for low, high in spans for x in range(low, high, even_size(high - low, most))]
        width, last = int(np.diff([*starts, plan.columns]).max()), len(starts) - 1
        blocks = BlockPlan(plan, lanes, tuple(starts), width, (last,), borders)
        # Each shape is compiled on its own.
        for _ in range(1 if borders else 3):
            more = (tuple(sorted({i, *blocks.shapes})) for i in range(0, last + 1, last // 24 + 1))
            best = min((blocks._replace(shapes=x) for x in more), key=BlockPlan.cost)
            blocks = best if best.cost() < 0.97 * blocks.cost() else blocks
        options.append(blocks)
    return min(options, key=BlockPlan.cost)


def plan_blocks(plan: Plan, draws: int, lams: np.ndarray) -> tuple[BlockPlan, Windows] | None:
    cost, single = plan.cost(), lams.itemsize == 4
    if cost * draws < _LEAST_JOB or lams.min() < np.finfo(lams.dtype).tiny ** 0.5:
        return None
    windows = _windows(lams)
    if windows is None:
        return None
    blocks = _cheapest(plan, windows.ratios.shape[1], single)
    if blocks.lanes * blocks.width * sum(plan.widest()) * plan.targets > _MOST_NUMBERS:
        return None
    # The updates gain more from single precision. Direct factorisations lose their Gram matrices.
    handicap = 1 if not single else 0.5 if plan.direct else 1.3
    return (blocks, windows) if handicap * blocks.cost() * len(windows.references) < cost else None
