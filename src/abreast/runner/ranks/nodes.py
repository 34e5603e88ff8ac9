"""Several hosts without Ray. Node 0 runs the user's program; each other node follows it, and starts its own workers."""

import contextlib
import secrets
import select
import socket
import time
from dataclasses import dataclass, field
from typing import Any, NoReturn

from abreast.core.errors import AbreastError, RankError, one_line
from abreast.core.notices import notice
from abreast.core.sizes import split
from abreast.distributed import network
from abreast.distributed.transport import name_ranks
from abreast.options.config import EngineConfig
from abreast.options.kinds import parse_address
from abreast.runner.model import Model
from abreast.runner.ranks import preflight
from abreast.runner.ranks.channel import Channel
from abreast.runner.ranks.crew import LONGER, Member, RankLate
from abreast.runner.ranks.door import Door
from abreast.runner.ranks.launcher import HostWorkers, Launcher
from abreast.system.children import package_digest

_TICK = 0.1


def _facts(config: EngineConfig) -> dict[str, str]:
    return preflight.layout(config) | {"Abreast's code": package_digest()}


@dataclass
class _Node:
    channel: Channel
    host: str
    endings: dict[tuple[str, int], str] = field(default_factory=dict)
    """By the token of the start, and the rank."""
    gone: Exception | None = None

    def tell(self, kind: str, **fields: object) -> None:
        with contextlib.suppress(OSError):
            self.listen()  # unread bytes would turn a close into a reset, which can overtake the last message
            self.channel.send(kind, fields)

    def listen(self) -> None:
        try:
            while message := self.channel.receive():
                self.endings[message.fields["token"], message.fields["rank"]] = str(message.fields["how"])
        except (OSError, KeyError, TypeError) as error:
            self.gone = self.gone or error


class NodeLauncher(Launcher):
    def __init__(self, config: EngineConfig) -> None:
        self._config, self._timeout = config, config.distributed_timeout_seconds
        self._ranks = split(config.tensor_parallel_size, config.nnodes)
        self._workers = HostWorkers(config, self._ranks[0])
        self._door = Door(parse_address(config.dist_init_addr or ""), self._timeout)
        self._nodes: dict[int, _Node] = {}

    def start(self, model: Model) -> list[Member]:
        self._gather_nodes()
        token = self._token = secrets.token_hex(16)
        for node in self._nodes.values():
            node.endings.clear()
            node.tell("start", token=token)
        own = self._workers.members(model, address=self._nodes[1].channel.socket.getsockname()[0])
        hosts = {rank: node.host for number, node in self._nodes.items() for rank in self._ranks[number]}
        return own + self._door.admit(hosts, token, self._farewell)

    def _gather_nodes(self) -> None:
        """A node that has gone may be started again, and is waited for."""
        config = self._config
        for number, node in list(self._nodes.items()):
            node.listen()
            if node.gone:
                self._nodes.pop(number).channel.close()

        def missing() -> list[int]:
            return [number for number in range(1, config.nnodes) if number not in self._nodes]

        if missing():
            notice(f"waiting at {config.dist_init_addr} for {name_ranks(missing(), 'node')}.")
        for channel, (kind, fields, _) in self._door.greetings(lambda: not missing()):
            if kind != "node" or type(fields.get("number")) is not int or not isinstance(fields.get("facts"), dict):
                channel.close()
                continue
            node = _Node(channel, one_line(f"{fields.get('host')} ({fields.get('address')})"))
            try:
                self._check(node, fields)
            except RankError as error:
                node.tell("end", fault=str(error))
                channel.close()
                raise
            self._nodes[fields["number"]] = node
        if late := missing():
            ranks = name_ranks([rank for number in late for rank in self._ranks[number]])
            raise RankLate(
                f"{name_ranks(late, 'Node')} ({ranks}) did not join {config.dist_init_addr} within "
                f"{self._timeout:g} s while starting. Run the same command on each host with its own --node-rank, and "
                f"open all TCP ports between them. {LONGER}"
            )

    def _check(self, node: _Node, fields: dict[str, Any]) -> None:
        label = f"Node {fields['number']} on {node.host}"
        preflight.compare(_facts(self._config), "node 0", [(label, fields["facts"])], "the hosts were joining")
        if fields["number"] in self._nodes or not 0 < fields["number"] < self._config.nnodes:
            raise RankError(f"{label} has the number of another host. Give each its own node_rank.")
        if fields.get("fault"):
            raise RankError(f"{label} cannot start its ranks: {fields['fault']}")

    def _farewell(self, rank: int, wait: float) -> str | None:
        node = self._nodes[next(number for number, ranks in enumerate(self._ranks) if rank in ranks)]
        deadline = time.monotonic() + wait
        node.listen()
        while (self._token, rank) not in node.endings and not node.gone and time.monotonic() < deadline:
            time.sleep(_TICK)
            node.listen()
        ended = isinstance(node.gone, ConnectionError)  # a dead link is left to the deadlines
        return node.endings.get((self._token, rank), "the command on its host has ended" if ended else None)

    def stop(self) -> None:
        for node in self._nodes.values():
            node.tell("stop")
        self._door.dismiss()
        self._workers.stop()

    def close(self, fault: str | None = None) -> None:
        while self._nodes:
            _, node = self._nodes.popitem()
            node.tell("end", fault=fault)
            node.channel.close()
        self.stop()
        self._door.close()


def follow(config: EngineConfig) -> NoReturn:
    """Serves node 0 until it is done, and then ends the program: what follows in it is node 0's to run."""
    address, timeout = parse_address(config.dist_init_addr or ""), config.distributed_timeout_seconds
    ranks, fault = split(config.tensor_parallel_size, config.nnodes)[config.node_rank], None
    try:
        workers = HostWorkers(config, ranks)
    except AbreastError as error:
        fault = error
    notice(f"node {config.node_rank} is joining {config.dist_init_addr}, to run {name_ranks(ranks)}.")
    try:
        channel = Channel(network.connect(address, min(timeout, 2) if fault else timeout))
    except OSError as error:
        raise fault or RankError(
            f"Node {config.node_rank} on {socket.gethostname()} could not join node 0 at {config.dist_init_addr} "
            f"within {timeout:g} s ({one_line(error)}). Start node 0, check that this is its address, and open all TCP "
            "ports between the hosts. To wait longer, raise distributed_timeout_seconds."
        ) from None
    with contextlib.closing(channel):
        channel.watch_link(timeout)
        who = {"number": config.node_rank, "host": socket.gethostname(), "address": channel.socket.getsockname()[0]}
        channel.send("node", who | {"facts": _facts(config), "fault": fault and str(fault)})
        if fault:
            raise fault
        try:
            reason = _serve(channel, workers)
        except OSError as error:
            reason = f"Its connection broke ({one_line(error)}). See its own output, and check the link to it."
        finally:
            workers.stop()
    if reason:
        raise RankError(f"Node 0 at {config.dist_init_addr} has stopped. {reason}")
    notice("node 0 is done.")
    raise SystemExit(0)


def _serve(channel: Channel, workers: HostWorkers) -> Any:
    """Returns why node 0 stopped, if something went wrong."""
    poll, door = select.poll(), channel.socket.getpeername()[:2]
    poll.register(channel.socket, select.POLLIN)
    token = None
    while True:
        if poll.poll(2000 * _TICK) and (order := channel.receive()):
            workers.stop()
            if order.kind == "end":
                return order.fields["fault"]
            for rank in workers.ranks if order.kind == "start" else ():
                token = order.fields["token"]
                workers.spawn(rank, workers.config.model, door=door, token=token)
            continue
        for rank, process in list(workers.processes.items()):
            if how := process.farewell(0):
                del workers.processes[rank]
                with contextlib.suppress(OSError):  # node 0's last message may still be there to read
                    channel.send("ended", {"rank": rank, "how": how, "token": token})
