"""How replicas share a host, and what is refused."""

import gc
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from abreast import LLM, AbreastError
from abreast.core.sizes import GIB, MIB
from abreast.options.config import EngineConfig
from abreast.runner.ceilings import Site, name_sites
from abreast.runner.plan import Needs
from abreast.runner.planner import plan_memory
from abreast.runner.ranks import launcher
from abreast.runner.replicas import ReplicaGroups
from abreast.system import host
from abreast.system.supervisor import Child, Supervisor

from support.processes import in_process
from support.ranks import alive, eventually, sabotage, workers


def test_shared_weights_count_once_on_a_host_unless_they_are_streamed(capsys):
    def planned(weights, shared):
        site = Site("other", host.Memory(10 * GIB, 10 * GIB, "RAM"), None, 0, weights, 64 * MIB, [MIB], host="other")
        sites = [site, *[replace(site, maps=0 if shared else None)] * 2]
        needs = Needs(
            "",
            SimpleNamespace(context=512, windows=[None], vocabulary=8, is_encoder=False, pools=False),
            sites,
            lambda _: [0] * 3,
        )
        return plan_memory(EngineConfig("m", data_parallel_size=3), needs)

    plan = planned(6 * GIB, shared=True)
    assert plan.limits.resident == 1 and "weights 6.00 GiB" in capsys.readouterr().err
    assert plan.on_device([0, 1, 2])["weights"] == plan.on_device([2])["weights"] == 6 * GIB
    assert plan.on_device([0, 1, 2])["cache"] == 3 * plan.cache[0]
    for plan in (planned(6 * GIB, shared=False), planned(12 * GIB, shared=True)):
        assert plan.limits.resident < 1 and plan.on_device([0, 1, 2])["weights"] == 3 * plan.weights[0] < 9 * GIB


def test_each_rank_of_each_replica_has_a_gpu_of_its_own(monkeypatch):
    devices = []
    monkeypatch.setattr(launcher, "count_gpus", lambda: 6)
    monkeypatch.setattr(Supervisor, "start", lambda *_, **__: None)
    monkeypatch.setattr(Child, "send", lambda _, spec: devices.append(json.loads(spec)["options"]["device"]))
    config = EngineConfig("m", device="cuda", tensor_parallel_size=2, data_parallel_size=3)
    for each in ReplicaGroups(config)._launchers:
        each.spawn("m")
    assert devices == [f"cuda:{gpu}" for gpu in range(6)]
    with pytest.raises(AbreastError, match=r"need 8 GPUs, and torch sees 6.* or data_parallel_size"):
        ReplicaGroups(replace(config, data_parallel_size=4))
    with pytest.raises(AbreastError, match=r"need 7 GPUs, and torch sees 6.* Lower data_parallel_size, make"):
        ReplicaGroups(replace(config, tensor_parallel_size=1, data_parallel_size=7))
    monkeypatch.setattr(launcher, "count_gpus", lambda: 0)
    with pytest.raises(AbreastError, match=r"torch sees 0.* Run `abreast doctor`"):
        ReplicaGroups(config)


@pytest.mark.parametrize(
    ("ranks", "replicas", "sites", "name"),
    [
        (2, 1, [1], "rank 1"),
        (1, 3, [2], "replica 2"),
        (2, 2, [0, 1, 2, 3], "replicas 0 and 1"),
        (2, 2, [3], "rank 1 of replica 1"),
        (2, 2, [0, 1, 2], "ranks 0 and 1 of replica 0 and rank 0 of replica 1"),
    ],
)
def test_a_plan_counts_ranks_within_their_replica(ranks, replicas, sites, name):
    assert name_sites(EngineConfig("m", tensor_parallel_size=ranks, data_parallel_size=replicas), sites) == name


@pytest.mark.slow
def test_notices_about_ranks_name_their_replica(tiny, capsys):
    with LLM(tiny, device="cpu", data_parallel_size=2, pipeline_parallel_size=2) as llm:
        workers(replica=1)[0].kill()
        eventually(lambda: llm._engine.replicas[1].failures)
    said = capsys.readouterr().err
    assert "Replica 0: ranks 0 and 1 on" in said and "Replica 1: ranks 0 and 1 on" in said
    assert "for replicas 0 and 1 on" in said and "Replica 1: Rank 0 on" in said


def test_replicas_on_hosts_without_ray_are_refused():
    with pytest.raises(AbreastError, match=r"one replica.*'ray'"):
        LLM("m", data_parallel_size=2, tensor_parallel_size=2, nnodes=2, dist_init_addr="127.0.0.1:1")


@pytest.mark.slow
def test_a_replica_that_differs_is_refused_and_no_worker_stays(tiny, monkeypatch, tmp_path):
    sabotage(monkeypatch, 0, "has_another_numpy", once=tmp_path / "done")

    def after_the_first(self, model, start=launcher.LocalLauncher.start):
        eventually(lambda: self.replica == 0 or (tmp_path / "done").exists())
        return start(self, model)

    monkeypatch.setattr(launcher.LocalLauncher, "start", after_the_first)
    with pytest.raises(AbreastError, match=r"Replica 1 differs from replica 0.*numpy is .*, not 0\.1"):
        LLM(tiny, device="cpu", data_parallel_size=2)
    assert not workers()


@pytest.mark.slow
def test_weights_that_cannot_be_shared_as_planned_are_refused(tiny, empty_disk_cache):
    (empty_disk_cache / "weights").write_text("not a folder")
    with pytest.raises(AbreastError, match=r"Replica 0: .*share their packed weights.*ABREAST_CACHE_DIR"):
        LLM(tiny, device="cpu", data_parallel_size=2)
    assert not workers()


@pytest.mark.slow
def test_dropping_the_last_reference_ends_the_workers(tiny):
    llm = LLM(tiny, device="cpu", data_parallel_size=2)
    llm.generate(["a", "b"])
    processes = [workers(replica=index)[0] for index in range(2)]
    del llm
    gc.collect()
    assert not any(map(alive, processes))


@pytest.mark.slow
def test_doctor_tries_every_replica(tiny, capsys):
    done = in_process(capsys, "doctor", tiny, "--device", "cpu", "-dp", 2)
    assert done.returncode == 0 and "2 replicas, each 1 rank of cpu" in " ".join(done.stdout.split())
    assert not workers()
