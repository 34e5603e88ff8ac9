"""``python -m abreast.distributed.launch``, also ``abreast launch``: runs a script once for each rank."""

import argparse
import contextlib
import os
import signal
import socket
import sys
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any, BinaryIO

from abreast.core.errors import ConfigError
from abreast.core.notices import notice
from abreast.distributed import network
from abreast.options.command import Parser, run_command, typed
from abreast.options.kinds import ADDRESS, parse_address, whole
from abreast.system.children import die_with_parent, how_it_ended
from abreast.system.gpus import count_gpus
from abreast.system.supervisor import Child, Supervisor

SUMMARY = "Run a script once for each rank, with abreast.distributed.init() ready in it."
LAUNCHED, SEGMENT = "ABREAST_LAUNCHED", "ABREAST_SEGMENT"
"""Variables that tell a script that this launcher started it, and which file is the shared memory, if any."""
_GRACE = 1.0
"""Seconds for the other ranks to fail by themselves, once one has."""
_PROMPT_SECONDS = 0.3
_PORT = 29500
_IGNORED = {
    "--job-id": "ranks meet at --master",
    "--log-level": "all output is logged",
    "--max-restart": "a script that fails is not run again",
}


def _count(text: str) -> int | None:
    return None if text in ("auto", "gpu") else int(typed(whole(1, 4096))(text))


def add_arguments(parser: Any) -> None:
    add = parser.add_argument
    add("--nproc-per-node", type=_count, metavar="N", help="processes on this host (default: one per GPU, else 1)")
    add("--devices", "--gpus", "--selected-gpus", metavar="0,1", help="the GPUs to use, one per process")
    add("--log-dir", type=Path, default=Path("log"), metavar="DIR", help="for workerlog.N (default: log)")
    add("--nnodes", type=typed(whole(1, 4096)), metavar="N", help="how many hosts run this command")
    add("--node-rank", "--rank", type=typed(whole(0)), metavar="N", help="which of them this is, from 0")
    add("--master", "--dist-init-addr", type=typed(ADDRESS), metavar="HOST:PORT", help="node 0, and a free port on it")
    add("--master-addr", metavar="HOST", help="the host of --master, as torchrun spells it")
    add("--master-port", type=typed(whole(1, 65535)), metavar="PORT", help="and its port")
    add("--ips", metavar="A,B", help="the addresses of all hosts, in place of the flags above")
    for flag in _IGNORED:
        add(flag, help=argparse.SUPPRESS)
    add("--run-mode", choices=["collective"], help=argparse.SUPPRESS)
    add("--standalone", action="store_true", help=argparse.SUPPRESS)
    add("--module", "-m", action="store_true", help="run SCRIPT as `python -m` does")
    add("script", metavar="SCRIPT")
    add("arguments", nargs=argparse.REMAINDER, metavar="...", help="for the script")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if sys.platform == "win32":
        raise ConfigError("Several ranks need Linux or macOS. Use WSL.")
    if not args.module and not os.path.exists(args.script):
        raise ConfigError(f"There is no script {Path(args.script).absolute()}. Check the path, or use -m for a module.")
    for flag, why in _IGNORED.items():
        if getattr(args, flag[2:].replace("-", "_")):
            notice(f"{flag} has no effect: {why}.")
    count, on_gpus = _processes(args)
    nodes, node, master = _hosts(args)
    shared = {"WORLD_SIZE": nodes * count, "LOCAL_WORLD_SIZE": count, "PADDLE_TRAINERS_NUM": nodes * count}
    common = shared | {"MASTER_ADDR": master[0], "MASTER_PORT": master[1], "PYTHONUNBUFFERED": 1}
    variables = {
        rank: common | {"RANK": rank, "PADDLE_TRAINER_ID": rank, "LOCAL_RANK": local_rank}
        for local_rank, rank in enumerate(range(node * count, (node + 1) * count))
    }
    python = [sys.executable, "-m"] if args.module else [sys.executable]
    command = [*(["bash"] if args.script.endswith(".sh") else python), args.script, *args.arguments]
    return _run_ranks(command, variables, args.log_dir, share_memory=nodes == 1 and not on_gpus)


def _processes(args: argparse.Namespace) -> tuple[int, bool]:
    """How many run on this host, and whether each has a GPU."""
    named = [gpu.strip() for gpu in args.devices.split(",") if gpu.strip()] if args.devices else []
    if named and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) != "":
        if visible is not None and not set(named) <= set(visible.split(",")):
            raise ConfigError(f"--devices {args.devices} is not within CUDA_VISIBLE_DEVICES={visible}. Change either.")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(named)
    gpus = count_gpus()
    count = args.nproc_per_node or len(named) or gpus or 1
    if 0 < gpus < count:
        raise ConfigError(
            f"{count} processes need {count} GPUs, and torch sees {gpus}. Lower --nproc-per-node, or set "
            "CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    if named and not gpus:
        notice(f"torch sees no GPU among --devices {args.devices}, so the processes run on the CPU.")
    return count, gpus > 0


def _hosts(args: argparse.Namespace) -> tuple[int, int, tuple[str, int]]:
    """How many there are, which this is, and where they meet."""
    ips = [ip.strip() for ip in args.ips.split(",")] if args.ips else []
    nodes, node = args.nnodes or len(ips) or 1, args.node_rank
    host, port = parse_address(args.master) if args.master else (args.master_addr or [*ips, None][0], args.master_port)
    if nodes == 1:
        with socket.create_server((network.LOOPBACK, 0)) as free:
            host, port, node = network.LOOPBACK, port or free.getsockname()[1], node or 0
    if node is None and len(own := [index for index, ip in enumerate(ips) if network.interface_of(ip)]) == 1:
        node = own[0]
    if host is None or node is None or node >= nodes:
        raise ConfigError(
            f"With --nnodes {nodes}, give every host the same --master HOST:PORT, which is node 0 and a free port on "
            f"it, and its own --node-rank from 0 to {nodes - 1}."
        )
    return nodes, node, (host, port or _PORT)


class _ScriptRank(Child):
    """All its output goes to its log, and line by line to the console, after its number."""

    def __init__(self, rank: int, log: BinaryIO) -> None:
        super().__init__(rank)
        self.log = log
        self.lost_a_peer = False
        self._traceback: list[bytes] = []
        """Held back for a moment, so that the one that caused a failure can be shown before the others."""
        self._traceback_time = self._output_time = 0.0

    def on_data(self, data: bytes, stream: str) -> None:
        self.log.write(data)
        self._output_time = time.monotonic()
        super().on_data(data, stream)

    def on_line(self, line: bytes, stream: str) -> None:
        self.lost_a_peer |= stream == "stderr" and b"PeerLost: " in line
        if stream == "stderr" and (self._traceback or b"Traceback (most recent call last)" in line):
            self._traceback_time = self._traceback_time if self._traceback else time.monotonic()
            self._traceback.append(line)
        else:
            self._show(line, stream)

    def show_prompt(self) -> None:
        """A line that stays unfinished may be waiting for an answer."""
        if self.unfinished["stdout"] and time.monotonic() - self._output_time > _PROMPT_SECONDS and sys.stdout.isatty():
            self._show(self.unfinished["stdout"], "stdout")
            self.unfinished["stdout"] = b""

    def show_traceback(self, older_than: float = 0.0) -> None:
        while self._traceback and time.monotonic() - self._traceback_time >= older_than:
            self._show(self._traceback.pop(0), "stderr")

    def _show(self, line: bytes, stream: str) -> None:
        console = getattr(sys, stream).buffer
        console.write(b"[rank %d] " % self.rank + line)
        console.flush()


def identify(segment: int) -> str:
    """Tells the segment from another file with the same descriptor, in a process that did not inherit it."""
    with contextlib.suppress(OSError):
        status = os.fstat(segment)
        return f"{segment}:{status.st_dev}:{status.st_ino}"
    return ""


def _run_ranks(command: list[str], variables: dict[int, dict[str, Any]], logs: Path, share_memory: bool) -> int:
    """Runs each rank with its ``variables``, and ends all when one fails. Returns the exit status."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    with Supervisor(share_memory) as supervisor:
        try:
            logs.mkdir(parents=True, exist_ok=True)
            files = {rank: supervisor.enter_context((logs / f"workerlog.{rank}").open("ab", 0)) for rank in variables}
        except OSError as error:
            raise ConfigError(f"The logs cannot go to {logs} ({error.strerror}). Choose another --log-dir.") from None
        ranks = {rank: _ScriptRank(rank, file) for rank, file in files.items()}
        inherited = {name: value for name, value in os.environ.items() if name != SEGMENT} | {LAUNCHED: "1"}
        inherited |= {} if supervisor.segment is None else {SEGMENT: identify(supervisor.segment)}
        for rank, child in ranks.items():
            environment = inherited | {name: str(value) for name, value in variables[rank].items()}
            stdin = None if rank == min(ranks) else DEVNULL
            supervisor.start(child, command, stdin=stdin, stderr=PIPE, env=environment, preexec_fn=die_with_parent)
        while supervisor.running and not supervisor.failed and not signals:
            for child in ranks.values():
                child.show_prompt()
                child.show_traceback(older_than=3 * _GRACE)
            supervisor.poll()
        supervisor.wait(_GRACE, unless=lambda: bool(signals))
        failed = [ranks[rank] for rank in supervisor.failed]
        if not signals:
            supervisor.terminate(3 * _GRACE)
        return _forward_signal(supervisor, signals) if signals else _report(failed, list(ranks.values()))


def _forward_signal(supervisor: Supervisor, signals: list[int]) -> int:
    """Passes the signal on, and gives the ranks a little time to finish. A second signal ends that wait."""
    from_keyboard = False
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:  # which sends Ctrl-C to the ranks itself
        from_keyboard = signals[0] == signal.SIGINT and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    if not from_keyboard:
        supervisor.send_signal(signals[0])
    supervisor.wait(5 * _GRACE, unless=lambda: len(signals) > 1)
    return 128 + signals[0]


def _report(failed: list[_ScriptRank], ranks: list[_ScriptRank]) -> int:
    """``failed`` has the ranks that failed by themselves, in the order that they did."""
    if not failed:
        for child in ranks:
            child.show_traceback()
        return 0
    # A rank that failed because it lost another did not cause the failure, even if it ended first.
    first = min(failed, key=lambda child: child.lost_a_peer)
    status = first.process.returncode
    first.show_traceback()
    print(f"abreast: error: rank {first.rank} {how_it_ended(status)}. Its log is {first.log.name}.", file=sys.stderr)
    for other in ranks:
        if other is not first and other.process.returncode:
            fate = f"also failed: {other.last_line['stderr']}" if other in failed else "was stopped."
            print(f"  rank {other.rank} {fate}", file=sys.stderr)
    return status if status > 0 else 128 - status


def main() -> int:
    parser = Parser(prog="python -m abreast.distributed.launch", description=SUMMARY)
    add_arguments(parser)
    return run_command(parser, sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
