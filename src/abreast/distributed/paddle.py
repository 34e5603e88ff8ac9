"""The collectives as ``paddle.distributed`` spells them: functions that write their results into their arguments.

``src`` and ``dst`` are ranks of the world, also in another group. A rank outside the group does nothing. Every call is
over when it returns, so ``sync_op`` changes nothing.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from abreast.core.errors import CollectiveError, brief
from abreast.distributed import wire
from abreast.distributed.group import Group, from_world
from abreast.distributed.world import init


class ReduceOp:
    SUM = "sum"
    MAX = "max"
    MIN = "min"
    PROD = "prod"
    AVG = "avg"


class Task:
    """What a call returns, for scripts that wait for it."""

    def wait(self) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


class Outside:
    """What ``new_group`` gives a rank that is not in the group, since None stands for the world."""

    rank = size = -1

    def __bool__(self) -> bool:
        return False


AnyGroup = Group | Outside | None


def init_parallel_env() -> Group:
    return init()


def get_rank(group: AnyGroup = None) -> int:
    return (init() if group is None else group).rank


def get_world_size(group: AnyGroup = None) -> int:
    return (init() if group is None else group).size


def new_group(ranks: Iterable[int] | None = None) -> Group | Outside:
    """Its ranks are numbered in rising order."""
    return init().subgroup(range(init().size) if ranks is None else sorted(ranks)) or Outside()


def _on(group: AnyGroup, work: Callable[[Group], None]) -> Task:
    if not isinstance(group, Outside):
        work(group or init())
    return Task()


def _write(target: Any, value: Any) -> None:
    """A wrong target is refused after the exchange, so that the ranks stay in step."""
    writable = wire.is_tensor(target) or (isinstance(target, np.ndarray) and target.flags.writeable)
    if not writable or str(wire.form_of(target)) != str(wire.form_of(value)):
        given = wire.form_of(target) if writable else brief(target)
        raise CollectiveError(
            f"rank {init().rank} got {wire.form_of(value)}, and cannot write it into {given}. Pass a writable array or "
            "tensor of that shape and dtype."
        )
    if wire.is_tensor(target):
        target.detach().copy_(wire.library(target).as_tensor(value))
    else:
        target[...] = value.cpu().numpy() if wire.is_tensor(value) else value


def _fill(targets: Any, values: list[Any]) -> None:
    """An empty list gets the values. One that has as many arrays or tensors has them overwritten."""
    if not isinstance(targets, list) or len(targets) not in (0, len(values)):
        raise CollectiveError(
            f"rank {init().rank} got {len(values)} values, and cannot put them into {brief(targets)}. Pass an empty "
            "list, or one with an array or a tensor for each rank."
        )
    for target, value in zip(targets, values, strict=False):
        _write(target, value)
    targets += values[len(targets) :]


def barrier(group: AnyGroup = None) -> None:
    _on(group, Group.barrier)


def all_gather(tensor_list: list[Any], tensor: Any, group: AnyGroup = None, sync_op: bool = True) -> Task:
    return _on(group, lambda it: _fill(tensor_list, it.all_to_all([tensor] * it.size)))


def all_gather_object(object_list: list[Any], obj: Any, group: AnyGroup = None) -> None:
    """Appends to the list, unless that holds only None, as a script that was written for torch has it."""

    def work(it: Group) -> None:
        gathered = it.all_gather_object(obj)
        object_list[len(object_list) if any(each is not None for each in object_list) else 0 :] = gathered

    _on(group, work)


def all_reduce(tensor: Any, op: str = ReduceOp.SUM, group: AnyGroup = None, sync_op: bool = True) -> Task:
    return _on(group, lambda it: _write(tensor, it.all_reduce(tensor, op)))


def broadcast(tensor: Any, src: int, group: AnyGroup = None, sync_op: bool = True) -> Task:
    return _on(group, lambda it: _write(tensor, it.broadcast(tensor, from_world(it, "broadcast", "src", src))))


def reduce(tensor: Any, dst: int, op: str = ReduceOp.SUM, group: AnyGroup = None, sync_op: bool = True) -> Task:
    def work(it: Group) -> None:
        if (total := it.reduce(tensor, from_world(it, "reduce", "dst", dst), op)) is not None:
            _write(tensor, total)

    return _on(group, work)


def gather(
    tensor: Any, gather_list: list[Any] | None = None, dst: int = 0, group: AnyGroup = None, sync_op: bool = True
) -> Task:
    def work(it: Group) -> None:
        if values := it.gather(tensor, from_world(it, "gather", "dst", dst)):
            _fill(gather_list, values)

    return _on(group, work)


def scatter(tensor: Any, tensor_list: Any = None, src: int = 0, group: AnyGroup = None, sync_op: bool = True) -> Task:
    def work(it: Group) -> None:
        _write(tensor, it.scatter(tensor_list, from_world(it, "scatter", "src", src), like=tensor))

    return _on(group, work)


def reduce_scatter(
    tensor: Any, tensor_list: Any, op: str = ReduceOp.SUM, group: AnyGroup = None, sync_op: bool = True
) -> Task:
    return _on(group, lambda it: _write(tensor, it.reduce_scatter(tensor_list, op)))


def alltoall(out_tensor_list: Any, in_tensor_list: Any, group: AnyGroup = None, sync_op: bool = True) -> Task:
    """Paddle 2.5 had the lists in the other order, which is taken too if the second is empty."""
    if isinstance(in_tensor_list, list) and not in_tensor_list:
        out_tensor_list, in_tensor_list = in_tensor_list, out_tensor_list
    return _on(group, lambda it: _fill(out_tensor_list, it.all_to_all(in_tensor_list)))


all_to_all = alltoall


def send(tensor: Any, dst: int = 0, group: AnyGroup = None, sync_op: bool = True) -> Task:
    return _on(group, lambda it: it.send(tensor, from_world(it, "send", "dst", dst)))


def recv(tensor: Any, src: int = 0, group: AnyGroup = None, sync_op: bool = True) -> Task:
    return _on(group, lambda it: _write(tensor, it.recv(from_world(it, "recv", "src", src), like=tensor)))
