"""The seconds that a model's steps take, as a line in their rows, fitted to the latest ones."""

_ROW_SHARE, _PRIOR_WEIGHT = 0.1, 8.0
"""What a row adds to a step of one row, as far as the steps have not differed enough to tell."""
_MEMORY = 0.98


class StepCost:
    def __init__(self) -> None:
        self.first = self.row = 0.0
        """Of a step with one row, and of each further row. Both are 0 until a step has been timed."""
        self._sums = [0.0] * 5

    def of(self, rows: int) -> float:
        return self.first + self.row * (rows - 1)

    def record(self, rows: int, seconds: float) -> None:
        """Least squares of the relative errors. A slow step may have been interrupted, but a fast one is believed."""
        x, expected = rows - 1, self.of(rows) or seconds
        y, weight = min(seconds, 2 * expected), (1 + _ROW_SHARE * x) ** -2
        memory = _MEMORY if 2 * seconds > expected else 0.5
        terms = 1, x, x * x, y, x * y
        self._sums = [memory * old + weight * term for old, term in zip(self._sums, terms, strict=True)]
        count, xs, xxs, ys, xys = self._sums
        a, b, c = count + _PRIOR_WEIGHT * _ROW_SHARE**2, xs - _PRIOR_WEIGHT * _ROW_SHARE, xxs + _PRIOR_WEIGHT
        first, row = ys * c - xys * b, xys * a - ys * b
        share = min(max(row / first, 0.01), 1.0) if first > 0 else 1.0
        self.first = ys / (count + share * xs)
        self.row = share * self.first
