"""``python -m abreast.distributed.launch``, also ``abreast launch``: runs a script once for each rank."""

import argparse
import os
import socket
import sys
from pathlib import Path
from typing import Any

from abreast.core.errors import ConfigError
from abreast.core.notices import notice
from abreast.distributed import network
from abreast.distributed.script_ranks import run_ranks
from abreast.options.command import Parser, run_command, typed
from abreast.options.kinds import ADDRESS, parse_address, whole
from abreast.system.gpus import count_gpus

SUMMARY = "Run a script once for each rank, with abreast.distributed.init() ready in it."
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
    return run_ranks(command, variables, args.log_dir, share_memory=nodes == 1 and not on_gpus)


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


def main() -> int:
    parser = Parser(prog="python -m abreast.distributed.launch", description=SUMMARY)
    add_arguments(parser)
    return run_command(parser, sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
