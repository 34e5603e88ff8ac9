"""The ops at the ends of a pipeline stage. They only read and write the stage's buffers for its two messages.

The messages travel before and after a step. So no op waits for another stage, and each stage may pad a step, or replay
it as a graph, in its own way.
"""

from dataclasses import dataclass

from abreast.program.op import Access, Axis, Op, Operands, Split, Value


@dataclass(frozen=True)
class Receive(Op, axis=Axis.SERIAL, split=Split.NONE, access=Access.NONE):
    """What the stage before has sent. The host puts it in place before a step runs, so this must be the first op."""

    out: Value

    def evaluate(self, given: Operands) -> None:
        raise NotImplementedError("one stage cannot evaluate a message; the ranks test their links together")


@dataclass(frozen=True)
class Send(Op, axis=Axis.SERIAL, split=Split.NONE, access=Access.NONE):
    """Puts values side by side, for the next stage. It must be the body's last op.

    ``out`` has no columns, and so neither have the stage's logits.
    """

    out: Value
    values: tuple[Value, ...]

    @property
    def width(self) -> int:
        return sum(value.width for value in self.values)

    def evaluate(self, given: Operands) -> None:
        raise NotImplementedError("one stage cannot evaluate a message; the ranks test their links together")
