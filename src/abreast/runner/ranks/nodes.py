"""Several hosts without Ray. Node 0 runs the user's program; each other node follows it, and starts its own workers."""

import contextlib
import secrets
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
from abreast.runner.ranks.channel import Channel, Listener
from abreast.runner.ranks.launcher import LocalLauncher
from abreast.runner.ranks.shares import node_ranks
from abreast.runner.ranks.workers import RAISE_TIMEOUT, RankTimeout, Worker
from abreast.system.polling import attempts

_TICK = 0.1


@dataclass
class _Node:
    channel: Channel
    host: str
    exits: dict[tuple[str, int], str] = field(default_factory=dict)
    """How its workers ended, by the token of their start and their rank."""
    error: Exception | None = None

    def send(self, kind: str, **fields: object) -> None:
        with contextlib.suppress(OSError):
            self.read_exits()  # unread bytes would turn a close into a reset, which can overtake the last message
            self.channel.send(kind, fields)

    def read_exits(self) -> None:
        try:
            while message := self.channel.receive():
                self.exits[message.fields["token"], message.fields["rank"]] = str(message.fields["how"])
        except (OSError, KeyError, TypeError) as error:
            self.error = self.error or error


class NodeLauncher(LocalLauncher):
    """Node 0: runs its own ranks, and tells the other nodes when to start and stop theirs."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._shares = split(config.world_size, config.nnodes)
        self._listener = Listener(parse_address(config.dist_init_addr or ""), self.timeout)
        self._nodes: dict[int, _Node] = {}

    def start(self, model: Model) -> list[Worker]:
        self._wait_for_nodes()
        self._token = secrets.token_hex(16)
        for node in self._nodes.values():
            node.exits.clear()
            node.send("start", token=self._token)
        address = self._nodes[1].channel.socket.getsockname()[:2]  # of the listener, as the other hosts reach it
        self.spawn(str(model.checkpoint.path), listener=address, token=self._token)
        hosts = [socket.gethostname(), *(self._nodes[number].host for number in sorted(self._nodes))]
        by_rank = [host for host, ranks in zip(hosts, self._shares, strict=True) for _ in ranks]
        return self._accept_workers(self._listener, by_rank, self._token)

    def _wait_for_nodes(self) -> None:
        """A node whose command has ended may be started again, and is waited for."""
        for number, node in list(self._nodes.items()):
            node.read_exits()
            if node.error:
                self._nodes.pop(number).channel.close()
        missing = [number for number in range(1, self.config.nnodes) if number not in self._nodes]
        if missing:
            notice(f"waiting at {self.config.dist_init_addr} for {name_ranks(missing, 'node')}.")
        for channel, (kind, fields, _) in self._listener.first_messages(until=lambda: not missing):
            if kind != "node" or type(fields.get("number")) is not int or not isinstance(fields.get("facts"), dict):
                channel.close()
                continue
            node = _Node(channel, one_line(f"{fields.get('host')} ({fields.get('address')})"))
            label = f"Node {fields['number']} on {node.host}"
            try:
                preflight.compare(preflight.launch_facts(self.config), "node 0", {label: fields["facts"]}, "joining")
                if fields["number"] not in missing:
                    raise RankError(f"{label} has the number of another host. Give each its own node_rank.")
                if fields.get("fault"):
                    raise RankError(f"{label} cannot start its ranks: {fields['fault']}")
            except RankError as error:
                node.send("end", fault=str(error))
                channel.close()
                raise
            missing.remove(fields["number"])
            self._nodes[fields["number"]] = node
        if missing:
            ranks = name_ranks([rank for number in missing for rank in self._shares[number]])
            raise RankTimeout(
                f"{name_ranks(missing, 'Node')} ({ranks}) did not join {self.config.dist_init_addr} within "
                f"{self.timeout:g} s while starting. Run the same command on each host with its own --node-rank, and "
                f"open all TCP ports between them. {RAISE_TIMEOUT}"
            )

    def exit_reason(self, rank: int, wait: float) -> str | None:
        if rank in self.ranks:
            return super().exit_reason(rank, wait)
        node = next(node for number, node in self._nodes.items() if rank in self._shares[number])
        for _ in attempts(wait, _TICK):
            node.read_exits()
            if (self._token, rank) in node.exits or node.error:
                break
        ended = isinstance(node.error, ConnectionError)  # a dead link is left to the deadlines
        return node.exits.get((self._token, rank), "the command on its host has ended" if ended else None)

    def stop(self) -> None:
        for node in self._nodes.values():
            node.send("stop")
        super().stop()

    def close(self, fault: str | None = None) -> None:
        while self._nodes:
            _, node = self._nodes.popitem()
            node.send("end", fault=fault)
            node.channel.close()
        self.stop()
        self._listener.close()


def follow(config: EngineConfig) -> NoReturn:
    """Serves node 0 until it is done, and then ends the program, since only node 0 runs the rest of it."""
    address, timeout = parse_address(config.dist_init_addr or ""), config.distributed_timeout_seconds
    ranks, fault = node_ranks(config), None
    try:
        launcher = LocalLauncher(config)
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
        channel.keep_alive(timeout)
        who = {"number": config.node_rank, "host": socket.gethostname(), "address": channel.socket.getsockname()[0]}
        channel.send("node", who | {"facts": preflight.launch_facts(config), "fault": fault and str(fault)})
        if fault:
            raise fault
        try:
            reason = _serve(channel, launcher)
        except OSError as error:
            reason = f"Its connection broke ({one_line(error)}). See its own output, and check the link to it."
        finally:
            launcher.stop()
    if reason:
        raise RankError(f"Node 0 at {config.dist_init_addr} has stopped. {reason}")
    notice("node 0 is done.")
    raise SystemExit(0)


def _serve(channel: Channel, launcher: LocalLauncher) -> Any:
    """Starts and stops workers as node 0 says, and reports those that end. Returns node 0's fault, if it had one."""
    listener, token, running = channel.socket.getpeername()[:2], None, set[int]()
    channel.socket.setblocking(False)
    while True:
        time.sleep(_TICK)
        while command := channel.receive():
            launcher.stop()
            running.clear()
            if command.kind == "end":
                return command.fields["fault"]
            if command.kind == "start":
                token, running = command.fields["token"], set(launcher.ranks)
                launcher.spawn(launcher.config.model, listener=listener, token=token)
        for rank in sorted(running):
            if how := launcher.exit_reason(rank, 0):
                running.remove(rank)
                with contextlib.suppress(OSError):  # node 0's last message may still be there to read
                    channel.send("ended", {"rank": rank, "how": how, "token": token})
