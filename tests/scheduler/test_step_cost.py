import random

import pytest

from abreast.scheduler.step_cost import StepCost


@pytest.mark.parametrize("row", [0.0005, 0.005, 0.01])
def test_the_line_is_found_in_spite_of_a_slow_start_and_interruptions(row):
    cost, rng = StepCost(), random.Random(0)
    cost.record(1, 1.0)
    for _ in range(300):
        rows = rng.randint(1, 8)
        cost.record(rows, 0.02 + row * (rows - 1) + (0.5 if rng.random() < 0.02 else 0))
    for rows in (1, 5):
        assert cost.of(rows) == pytest.approx(0.02 + row * (rows - 1), rel=0.2)
