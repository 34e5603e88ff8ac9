"""A rank's links: to the other ranks of its stage, and to its counterparts in the stages before and after."""

from collections.abc import Sequence
from typing import Any

from abreast.backends.base import LocalExecutor
from abreast.core.step import Picked, Step
from abreast.distributed.rendezvous import Rendezvous
from abreast.distributed.shared import SharedMemory
from abreast.distributed.transport import PeerLost, Transport
from abreast.options.config import EngineConfig
from abreast.runner.ranks import preflight
from abreast.runner.ranks.shares import node_ranks, stage_ranks


class Links:
    def __init__(self, config: EngineConfig, rendezvous: Rendezvous, segment: int | None) -> None:
        """``segment`` is the memory that the ranks of this host share. Those of one stage then gather through it."""
        rank, size, self._device = rendezvous.rank, config.tensor_parallel_size, config.device
        world = rendezvous.host_transport() if self._device == "cpu" else None
        on_this_host = node_ranks(config)

        def among(ranks: Sequence[int]) -> Transport | None:
            if len(ranks) == 1 or ranks[0] < 0 or ranks[-1] >= config.world_size:
                return None
            return world.among(ranks) if world else rendezvous.gpu_transport(ranks)

        self._members = own, before, after = stage_ranks(config, rank // size), (rank - size, rank), (rank, rank + size)
        self.stage, self._before, self._after = among(own), among(before), among(after)
        if self.stage and segment is not None and config.nnodes > 1 and set(own) <= set(on_this_host):
            self.stage = SharedMemory(segment, rank, config.world_size, rendezvous.timeout).among(own)
        self._in_step = False

    @property
    def waiting(self) -> bool:
        """For another stage to send or to receive. Another thread may read it."""
        return any(link.progress % 2 for link in (self._before, self._after) if link)

    @property
    def progress(self) -> int:
        return sum(link.progress for link in (self.stage, self._before, self._after) if link)

    def describe(self) -> dict[str, str]:
        link = self._after or self._before or self.stage
        assert link
        return {"transport": link.name, "advice": link.advice, "within": (self.stage or link).name}

    def test(self) -> dict[str, Any]:
        """Gives the ranks whose bytes were wrong, and the times within the stage and to the next one."""
        result: dict[str, Any] = {"wrong": []}
        links = zip(("within", "before", "after"), (self.stage, self._before, self._after), self._members, strict=True)
        for name, link, members in links:
            if link:
                result[name] = preflight.check_link(link, self._device)
                result["wrong"] += [members[rank] for rank in result[name].pop("wrong")]
        return result

    def run(self, executor: LocalExecutor, step: Step) -> Picked:
        if not (self._before or self._after):
            return executor.run(step)
        if self._in_step:  # the next stage would take this step's message for that of the last
            raise PeerLost("an earlier step has failed on this rank.")
        self._in_step = True
        if self._before:
            self._before.broadcast(executor.incoming(len(step.tokens)), 0)
        picked = executor.run(step)
        if self._after:
            self._after.broadcast(executor.outgoing(len(step.tokens)), 0)
        self._in_step = False
        return picked
