"""``--nnodes``, with every node on loopback."""

import itertools
import pickle
import re
import shutil
import socket
import subprocess
import threading

import psutil
import pytest

from abreast import LLM, AbreastError, SamplingParams
from abreast.distributed import network
from abreast.system import polling

from support.checkpoints import edit_tensors
from support.engines import bits
from support.hosts import background
from support.processes import COMMAND, abreast, refusal
from support.ranks import PARAMS, PROMPTS, alive, eventually, free_port, workers


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


def flags(folder, address, size=3):
    return f"generate {folder} -p a --device cpu -tp {size} --nnodes 2 --node-rank 1 --dist-init-addr {address}".split()


def follower(*arguments):
    return background([*COMMAND, *flags(*arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def leader(folder, address, **options):
    return LLM(folder, device="cpu", tensor_parallel_size=3, nnodes=2, dist_init_addr=address, **options)


@pytest.mark.slow
def test_two_nodes_give_the_same_bits_also_after_a_death_and_strangers_disturb_nothing(llm, tiny, tmp_path, address):
    def knock():
        for noise in (b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", pickle.dumps(print), b"ABR1" + b"\xff" * 12):
            with network.connect(("127.0.0.1", int(address.partition(":")[2])), 30) as stranger:
                stranger.sendall(noise)

    threading.Thread(target=knock).start()
    elsewhere = shutil.copytree(tiny, tmp_path / "elsewhere")
    with follower(elsewhere, address) as node:
        with leader(tiny, address) as split:
            assert list(map(bits, split.generate(PROMPTS, PARAMS))) == list(map(bits, llm.generate(PROMPTS, PARAMS)))
            params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
            stream, theirs = split.stream("a", params), workers(psutil.Process(node.pid))
            head = next(stream)
            theirs[2].kill()
            assert head + "".join(stream) == "".join(llm.stream("a", params)) and set(theirs) == {1, 2}
        out, err = node.communicate(timeout=30)
    assert (node.returncode, out) == (0, "") and "node 0 is done" in err


@pytest.mark.slow
def test_each_node_runs_a_stage_whose_ranks_share_memory(llm, tiny, address, capsys):
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "nnodes": 2, "dist_init_addr": address}
    with (
        background([*COMMAND, *flags(tiny, address, 2), "-pp", 2], stderr=subprocess.DEVNULL),
        LLM(tiny, device="cpu", **layout) as split,
    ):
        assert list(map(bits, split.generate(PROMPTS, PARAMS))) == list(map(bits, llm.generate(PROMPTS, PARAMS)))
    assert re.search("all-gather over shared memory takes.*between two stages, over gloo", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        pytest.param(
            "weights", r"Rank 1 on .*\(127.0.0.1\) differs.*checkpoint is.*Copy the same files", marks=pytest.mark.slow
        ),
        ("size", "Node 1 on .* differs from node 0.*tensor_parallel_size=2.*same command"),
        ("folder", "Rank [12] on .*, while inspecting.*: There is no folder"),
    ],
)
def test_a_node_that_differs_is_named_on_both_hosts(tiny, folder, address, change, message):
    if change == "weights":
        edit_tensors(folder, lambda tensors: [it.mul_(2) for name, it in tensors.items() if "1.mlp.up" in name])
    with follower(folder / "gone" if change == "folder" else folder, address, 2 if change == "size" else 3) as node:
        with pytest.raises(AbreastError, match=message) as caught:
            leader(tiny, address)
        err = node.communicate(timeout=30)[1]
    assert node.returncode == 1 and str(caught.value)[-40:] in err and "Traceback" not in err


def test_a_node_that_never_comes_is_named(tiny, address, monkeypatch):
    monkeypatch.setattr(polling, "clock", itertools.count(step=30).__next__)
    with pytest.raises(
        AbreastError, match=rf"Node 1 \(ranks 1 and 2\) did not join {address} within 60 s.*--node-rank"
    ):
        leader(tiny, address)
    message = refusal(abreast(*flags(tiny, address), "--distributed-timeout-seconds", 1))
    assert f"could not join node 0 at {address} within 1 s" in message


def test_a_port_in_use_is_refused(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(AbreastError, match=r"in use.*free port"):
        leader(tiny, f"127.0.0.1:{taken.getsockname()[1]}")


@pytest.mark.slow
def test_a_follower_ends_with_its_workers_when_node_0_is_killed(tiny, address):
    command = [*COMMAND, "chat", tiny, *flags(tiny, address)[4:], "--node-rank", 0]
    with follower(tiny, address) as node, background(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as first:
        next(line for line in first.stderr if "memory plan" in line)
        theirs = workers(psutil.Process(node.pid))
        first.kill()
        assert "Node 0 at" in node.communicate(timeout=30)[1] and node.returncode == 1
        eventually(lambda: not any(map(alive, theirs.values())), 5)
