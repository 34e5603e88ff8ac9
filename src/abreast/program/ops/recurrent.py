"""The ops that carry a recurrent state. Each state's size follows from its op's widths, and so from a rank's share."""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from abreast.core.sizes import round_up, split
from abreast.core.step import Array
from abreast.program import formula
from abreast.program.op import Access, Axis, Cut, Op, Operands, Recurrent, Split, Value
from abreast.program.ops.heads import column_cut, head_cut
from abreast.weights.view import Weight

UNIT_LENGTH_EPS = 1e-6
"""Under the root, where the delta rule gives its queries and keys unit length."""
_RUN = 16


def state_row(width: int) -> int:
    """The floats in a row of a state. Kernels load and store it in whole vectors."""
    return round_up(width, _RUN)


@dataclass(frozen=True)
class Conv(Op, axis=Axis.SEQUENCES, split=Split.COLUMNS, access=Access.UPDATES):
    """A causal convolution of each column, and then a ``function`` of the formulas. The last tap is the token's own.

    Without taps, it gives the input of the token before. The state is the latest inputs, oldest first.
    """

    out: Value
    x: Value
    layer: int
    taps: tuple[Weight, ...] = ()
    bias: Weight | None = None
    function: str | None = None

    @property
    def kept(self) -> int:
        return len(self.taps) - 1 if self.taps else 1

    @property
    def state(self) -> Recurrent:
        return Recurrent(self.layer, 1, self.kept * state_row(self.x.width))

    def evaluate(self, given: Operands) -> Array:
        x, tokens = np.pad(given[self.x], ((self.kept, 0), (0, 0))), len(given[self.x])
        if not self.taps:
            return x[:tokens]
        y = sum(x[index : index + tokens] * given[tap] for index, tap in enumerate(self.taps)) + given.get(self.bias, 0)
        return np.asarray(formula.FUNCTIONS[self.function](y) if self.function else y)


@dataclass(frozen=True)
class Scan(Op, axis=Axis.SEQUENCES, split=Split.HEADS, access=Access.UPDATES):
    """Each head has a matrix S of keys by values. A token decays it, adds the product of its key and a row, and reads
    it with its query. Head h takes the key and the query of head (h + skip) // group.

    The decay is exp(-exp(log_rate) * step), where the step is softplus(steps + step_bias).
    """

    out: Value
    queries: Value
    keys: Value
    values: Value
    steps: Value
    """A column for each head."""
    layer: int
    log_rate: Weight
    step_bias: Weight
    key_dim: int
    group: int
    skip: int
    """The heads of the first key head that other ranks hold."""

    @property
    def heads(self) -> int:
        return self.steps.width

    @property
    def grain(self) -> int:
        return self.values.width // self.heads

    @property
    def state(self) -> Recurrent:
        return Recurrent(self.layer, self.heads, self.key_dim * state_row(self.grain))

    @property
    def gates(self) -> tuple[Value, ...]:
        """The inputs that have one column for each head."""
        return (self.steps,)

    def cuts(self, ranks: int) -> dict[Value, Cut]:
        heads, shared = head_cut(self.heads, ranks), head_cut(self.heads, ranks, self.group)
        values, keys = column_cut(heads, self.grain), column_cut(shared, self.key_dim)
        cuts = {self.queries: keys, self.keys: keys, self.values: values, self.out: values}
        return cuts | dict.fromkeys(self.gates, heads)

    def on_rank(self, rank: int, ranks: int) -> "Scan":
        own = split(self.heads, ranks)[rank]
        return replace(self.changed(Weight, lambda it: it.part(own.start, own.stop)), skip=own.start % self.group)

    def _by_head(self, given: Operands) -> tuple[Array, Array, Array, Array]:
        """Queries, keys and values, by tokens, heads and columns; and the steps."""
        tokens, owners = len(given[self.values]), (np.arange(self.heads) + self.skip) // self.group
        queries, keys = (given[it].reshape(tokens, -1, self.key_dim)[:, owners] for it in (self.queries, self.keys))
        steps = np.logaddexp(0, given[self.steps] + given[self.step_bias])
        return queries, keys, given[self.values].reshape(tokens, self.heads, -1), steps

    @abstractmethod
    def evaluate(self, given: Operands) -> Array: ...


@dataclass(frozen=True)
class GatedDelta(Scan, axis=Axis.SEQUENCES, split=Split.HEADS, access=Access.UPDATES):
    """The gated delta rule. The row is sigmoid(strength) times the value less what S holds for the key.

    Keys get unit length, and queries the length 1 / sqrt(key_dim).
    """

    strengths: Value

    @property
    def gates(self) -> tuple[Value, ...]:
        return self.steps, self.strengths

    def evaluate(self, given: Operands) -> Array:
        *directions, values, steps = self._by_head(given)
        queries, keys = (it / np.sqrt(np.square(it).sum(-1, keepdims=True) + UNIT_LENGTH_EPS) for it in directions)
        decays, shares = np.exp(-np.exp(given[self.log_rate]) * steps), 1 / (1 + np.exp(-given[self.strengths]))
        matrix, out = np.zeros((self.heads, self.key_dim, self.grain)), np.empty(values.shape)
        for t in range(len(out)):
            matrix *= decays[t, :, None, None]
            row = shares[t, :, None] * (values[t] - np.einsum("hkv,hk->hv", matrix, keys[t]))
            matrix += keys[t, :, :, None] * row[:, None]
            out[t] = np.einsum("hkv,hk->hv", matrix, queries[t]) * self.key_dim**-0.5
        return out.reshape(len(out), -1)


@dataclass(frozen=True)
class SelectiveScan(Scan, axis=Axis.SEQUENCES, split=Split.HEADS, access=Access.UPDATES):
    """Mamba2's scan, whose C, B and x are the queries, keys and values. The row is the step times the value."""

    direct: Weight
    """D: this much of the value is added to the result."""
    least_step: float
    most_step: float

    def evaluate(self, given: Operands) -> Array:
        queries, keys, values, steps = self._by_head(given)
        steps = steps.clip(self.least_step, self.most_step)
        decays = np.exp(-np.exp(given[self.log_rate]) * steps)
        matrix, out = np.zeros((self.heads, self.key_dim, self.grain)), values * given[self.direct][:, None]
        for t in range(len(out)):
            matrix = matrix * decays[t, :, None, None] + keys[t, :, :, None] * (steps[t, :, None] * values[t])[:, None]
            out[t] += np.einsum("hkv,hk->hv", matrix, queries[t])
        return np.reshape(out, (len(out), -1))


@dataclass(frozen=True)
class Wkv(Op, axis=Axis.SEQUENCES, split=Split.COLUMNS, access=Access.UPDATES):
    """RWKV-4's mean of each column's values so far, weighted by exp(key - exp(log_rate) * the tokens in between).

    The token's own value has the weight exp(key + bonus). The state is the two sums, and the exponent that they share.
    """

    out: Value
    keys: Value
    values: Value
    layer: int
    log_rate: Weight
    bonus: Weight

    @property
    def state(self) -> Recurrent:
        return Recurrent(self.layer, 1, 3 * state_row(self.keys.width))

    def evaluate(self, given: Operands) -> Array:
        keys, values, out = given[self.keys], given[self.values], np.empty(given[self.values].shape)
        for t in range(len(out)):
            scores = keys[: t + 1] - np.exp(given[self.log_rate]) * np.arange(t - 1, -2, -1)[:, None]
            scores[t] = keys[t] + given[self.bonus]
            weights = np.exp(scores - scores.max(0))
            out[t] = (weights * values[: t + 1]).sum(0) / weights.sum(0)
        return out
