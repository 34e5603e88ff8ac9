"""Private networks and Ray clusters. Nothing started here can reach, or be reached from, outside."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from support.ranks import eventually

RAY = str(Path(sys.executable).with_name("ray"))


@contextlib.contextmanager
def ray_environment():
    """Variables for a Ray that finds no other. The folder's path is short, since sockets are made in it."""
    from huggingface_hub import constants

    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp", ignore_cleanup_errors=True) as folder:
        # Without this file, Ray asks the cloud's metadata service where it is, even with its statistics off.
        (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "disabled", "RAY_ADDRESS": ""}
        quiet["RAY_worker_niceness"] = "0"  # by default its workers get next to no time beside other tests
        yield {"HOME": folder, "RAY_TMPDIR": folder, "HF_HUB_CACHE": constants.HF_HUB_CACHE, **quiet}


@contextlib.contextmanager
def background(command, env=None, **options):
    """A process that is killed at the end, with all that it started."""
    environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
    child = subprocess.Popen(list(map(str, command)), env=environment, text=True, **options)
    try:
        yield child
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in psutil.Process(child.pid).children(recursive=True) if child.poll() is None else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        child.kill()
        child.communicate()


@contextlib.contextmanager
def ray_node(flags, env, prefix=()):
    log = Path(env["HOME"]) / uuid.uuid4().hex
    command = [*prefix, RAY, "start", "--block", "--object-store-memory=80000000", *flags.split()]
    with log.open("w") as out, background(command, env | {"PYTHONUNBUFFERED": 1}, stdout=out, stderr=out) as node:
        eventually(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, 90)
        assert node.poll() is None, log.read_text()
        yield psutil.Process(node.pid)


class Host:
    def __init__(self, namespace, name, address):
        self.namespace, self.name, self.address = namespace, name, address
        self.prefix = [
            "ip",
            "netns",
            "exec",
            namespace,
            "unshare",
            "-u",
            "sh",
            "-c",
            f'hostname {name}; exec "$@"',
            "-",
        ]

    def ip(self, words):
        subprocess.run(["ip", "-n", self.namespace, *words.split()], check=True)


@contextlib.contextmanager
def two_hosts():
    """Two network namespaces with their own names and addresses, and one link between them."""
    stem = f"abreast-{uuid.uuid4().hex[:8]}"
    hosts = Host(f"{stem}-a", "alpha", "10.231.0.1"), Host(f"{stem}-b", "beta", "10.231.0.2")
    with contextlib.ExitStack() as stack:
        for host in hosts:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", host.namespace]).returncode:
                pytest.skip("network namespaces cannot be made here: that takes root and iproute2")
            stack.callback(subprocess.run, ["ip", "netns", "delete", host.namespace])
        hosts[0].ip(f"link add wire type veth peer name wire netns {hosts[1].namespace}")
        for host in hosts:
            for words in ("link set lo up", f"addr add {host.address}/24 dev wire", "link set wire up"):
                host.ip(words)
        yield hosts
