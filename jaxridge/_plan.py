"""Choose, from shapes alone, how a grid kernel walks through the columns.

The costs are nanoseconds on one CPU core, fitted roughly to measurements. Only their ratios matter.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxridge._chunks import even_size

_MOST_COLUMNS_BY_RECURSION = 32
# Each stage, or shape of block, is compiled on its own.
_MOST_STAGES = 3
_WIDEST_BLOCK = 64


class Plan(NamedTuple):
    """The recursion through `stages`, or else blocks of at most `width` columns from `starts`."""

    ps: tuple[int, ...]
    rows: int  # of the triangular design
    lanes: int  # λ values handled at once
    targets: int
    stages: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    width: int = 0
    # False evaluates only the checkpoints, which suits a few widely spaced p.
    borders: bool = True
    # Blocks are padded to the size of the next of these blocks.
    shapes: tuple[int, ...] = ()

    @property
    def columns(self) -> int:
        return max(self.ps)

    def block_of_each_p(self) -> np.ndarray:
        return np.searchsorted(self.starts, self.ps, side="right") - 1

    def shape_of_each_block(self) -> np.ndarray:
        """An index into `shapes`, or one past its end for a block without a wanted p."""
        blocks = np.arange(len(self.starts))
        wanted = np.isin(blocks, self.block_of_each_p())
        return np.where(wanted, np.searchsorted(self.shapes, blocks), len(self.shapes)).astype(
            np.int32
        )

    def padded_size(self, block: int) -> tuple[int, int]:
        """How many rows its checkpoint decomposes, and how many columns it reaches."""
        start = self.starts[block]
        return max(1, min(start, self.rows)), min(start + self.width * self.borders, self.columns)

    def test_rows(self, reach: int) -> int:
        """Far past the interpolation peak, a QR pays for itself by leaving fewer test rows."""
        spanned = self.rows + self.width + self.targets
        pays = self.borders and reach > 1.6 * spanned and self.lanes * self.width > 3 * spanned
        return spanned if pays else reach

    def block_cost(self, block: int) -> float:
        size, r = self.padded_size(block)
        m, b, q = min(r, self.rows), self.width, self.targets
        rotating, r = (r * self.test_rows(r) ** 2 / 9) * (self.test_rows(r) < r), self.test_rows(r)
        checkpoint = 20_000 + 55 * size**2 + 0.06 * size**3 + m * r * (m + self.lanes * q) / 35
        cell = (
            0.25 * b * b + (2 * m * r + b * (3 * m + r)) / 35 + (m + r) * (1 + q) * (b / 25 + 0.7)
        )
        return checkpoint + rotating + self.borders * b * (self.lanes + 2) * cell

    def cost(self) -> float:
        """Of one draw's pass over the lanes."""
        P, m = self.columns, self.rows
        if self.stages:
            return 20_000 + P * (600 + (self.lanes + 8) * P * (0.22 * P + 0.8 * self.targets))
        uses = np.bincount(self.shape_of_each_block(), minlength=len(self.shapes))
        blocks = sum(
            count * self.block_cost(last) for count, last in zip(uses, self.shapes, strict=False)
        )
        return float(blocks + len(self.starts) * (15_000 + self.width * m * (m + P) / 10))

    def numbers(self) -> int:
        """Roughly the size of one draw's working arrays."""
        P, m, q = self.columns, self.rows, self.targets
        if self.stages:
            return self.lanes * P * (2 * P + 8 + 10 * q)
        steps = 1 + self.width * self.borders
        results = len(self.starts) * steps * (2 + 2 * q)
        return 6 * m * (m + P) + self.lanes * (steps * (m + P) * (4 + 2 * q) + results)


def _blocks(plan: Plan, edges: list[int], width: int, borders: bool) -> Plan:
    spans = [(lo, hi) for lo, hi in pairwise(edges) if hi > lo]
    starts = [s for lo, hi in spans for s in range(lo, hi, even_size(hi - lo, width))]
    width = int(np.diff([*starts, plan.columns]).max())
    plan = plan._replace(
        starts=tuple(starts if borders else [*starts, plan.columns]), width=width, borders=borders
    )
    wanted = [int(block) for block in np.unique(plan.block_of_each_p())]
    single, dearest = plan._replace(shapes=(wanted[-1],)), plan.block_cost(wanted[-1])
    savings = [(i + 1) * (dearest - plan.block_cost(block)) for i, block in enumerate(wanted)]
    if max(savings) < 0.1 * single.cost():
        return single
    return plan._replace(shapes=(wanted[int(np.argmax(savings))], wanted[-1]))


@cache
def make_plan(
    rank: int, ps: tuple[int, ...], lams: int, targets: int, single: bool, numbers: int, cpu: bool
) -> Plan:
    """`rank` bounds that of the centred design; `numbers` bounds the working arrays."""
    columns = max(ps)
    # In single precision a typical grid spans more than one anchor can serve.
    lanes = even_size(lams, min(128, -(-lams // 2) if single and lams >= 16 else lams))
    while True:
        plan = _cheapest(Plan(ps, min(rank, columns), lanes, targets), cpu)
        if plan.numbers() <= numbers or lanes == 1:
            return plan
        lanes = even_size(lams, lanes // 2)


def _cheapest(plan: Plan, cpu: bool) -> Plan:
    P, plans = plan.columns, []
    # Past the interpolation peak a running sum cancels, so wider designs restart there.
    if min(_MOST_COLUMNS_BY_RECURSION, plan.rows + 1) >= P:
        count = min(_MOST_STAGES, max(1, P // 6))
        plans.append(
            plan._replace(stages=tuple(round(P * ((i + 1) / count) ** 0.8) for i in range(count)))
        )
        if not cpu:
            return plans[0]
    plans += [_blocks(plan, [0, plan.rows, P], width, True) for width in (8, 12, 16, 24, 32, 48)]
    plans.append(_blocks(plan, [0, *sorted(set(plan.ps))], _WIDEST_BLOCK, False))
    return min(plans, key=Plan.cost)
