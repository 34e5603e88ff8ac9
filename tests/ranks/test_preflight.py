"""What would hang or go wrong later is refused at the start, with the rank, the host, the phase and the fix."""

import json
import shutil
import socket
import sys

import psutil
import pytest
import torch

from abreast import LLM, AbreastError, SamplingParams
from abreast.core.sizes import GIB, MIB
from abreast.distributed import nccl
from abreast.runner.ranks.cores import allot
from abreast.system import host

from support.checkpoints import edit_tensors, write_config_only
from support.processes import abreast, python, refusal, run
from support.ranks import hurry_once_hung, listening, sabotage, workers

HOST = socket.gethostname()


def start(folder, **options):
    return LLM(folder, **{"device": "cpu", "tensor_parallel_size": 3, "distributed_timeout_seconds": 2} | options)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("never_enters_the_collective", "^Rank 1 on HOST made no progress for 2 s while testing an all-gather.*Check"),
        ("sends_wrong_bytes", "got wrong bytes from rank 1 on HOST while testing an all-gather"),
        pytest.param(
            "never_connects", "^Rank 1 on HOST made no progress for 2 s while connecting.*ports", marks=pytest.mark.slow
        ),
        ("has_other_code", "^Rank 1 on HOST, run from .*abreast, differs.*while starting: Abreast's code.*Install"),
        ("has_another_numpy", r"^Rank 1 on HOST differs from rank 0.*inspecting.*numpy is 0.1, not.*Install numpy \d"),
        ("has_another_cpu", "^Rank 1 on HOST differs from rank 0.*CPU type is .*generic.*NUMBA_CPU_NAME"),
        ("exits_at_once", "^Rank 1 on HOST was lost while starting: it exited with status 1.*undefined symbol"),
    ],
)
def test_a_faulty_rank_is_named(tiny, monkeypatch, fault, message):
    sabotage(monkeypatch, 1, fault)
    with pytest.raises(AbreastError, match=message.replace("HOST", HOST)):
        start(tiny)
    assert not workers()


@pytest.mark.parametrize("fault", ["never_connects", "never_enters_the_collective"])
@pytest.mark.slow
def test_a_rank_that_gloo_waits_for_is_named(tiny, monkeypatch, tmp_path, fault):
    hurry_once_hung(monkeypatch, tmp_path / "hung")
    sabotage(monkeypatch, 1, fault)
    with pytest.raises(AbreastError, match=rf"^Rank 1 on {HOST} made no progress.*GLOO_"):
        start(tiny, backend="torch", tensor_parallel_size=2, distributed_timeout_seconds=12)


def test_a_workers_exception_arrives_as_itself(tiny, monkeypatch):
    sabotage(monkeypatch, 2, "runs_out_of_memory_loading")
    with pytest.raises(MemoryError, match=r"^no room for 7 bytes$") as caught:
        start(tiny)
    remote = str(caught.value.__cause__)
    assert f"Rank 2 on {HOST}, while loading its weights" in remote and "in throw" in remote and not workers()


@pytest.mark.slow
def test_a_bad_weight_in_one_ranks_share_is_a_checkpoint_error(folder):
    edit_tensors(folder, lambda tensors: [it[-1].fill_(torch.nan) for name, it in tensors.items() if "lm_head" in name])
    message = refusal(abreast("generate", folder, "-p", "a", "-tp", 2, "--device", "cpu"))
    assert f"Rank 1 on {HOST}, while loading its weights: lm_head.weight" in message and "NaN" in message


@pytest.mark.slow
def test_an_interface_that_does_not_exist_is_named_with_the_real_ones(tiny, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib7")
    with pytest.raises(ValueError, match=r"Rank \d on .*GLOO_SOCKET_IFNAME=ib7.*lo \(127.0.0.1\)"):
        start(tiny, backend="torch")


@pytest.mark.parametrize(("value", "works"), [("l", True), ("=l", False), ("^ib", True), ("ib,=x", False)])
def test_nccls_spellings_of_an_interface(monkeypatch, value, works):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", value)
    if works:
        nccl.prepare_environment("127.0.0.1", 1)
    else:
        with pytest.raises(AbreastError, match="NCCL_SOCKET_IFNAME"):
            nccl.prepare_environment("127.0.0.1", 1)


def test_nccl_keeps_to_loopback_and_off_a_small_dev_shm(monkeypatch, capsys):
    monkeypatch.setattr(nccl.os, "environ", {})
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage("/")._replace(free=8 * MIB))
    nccl.prepare_environment("127.0.0.1", 2)
    assert nccl.os.environ == {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_SHM_DISABLE": "1"}
    assert "128 MiB" in (said := capsys.readouterr().err) and "--shm-size" in said


def test_too_few_gpus_are_refused_with_both_counts(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    with pytest.raises(AbreastError, match=r"need 3 GPUs, and torch sees 2 \(CUDA_VISIBLE_DEVICES=4,5\)"):
        start(tiny, device="auto")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ({"tensor_parallel_size": 0}, "at least 1"),
        ({"distributed_executor_backend": "rey"}, "Did you mean 'ray'"),
        ({"tp_compress": "int4"}, "int8"),
        ({"nnodes": 2}, "dist_init_addr"),
        ({"node_rank": 1}, "nnodes is 1"),
        ({"nnodes": 2, "dist_init_addr": "nowhere"}, "host:port"),
        ({"nnodes": 4, "master_addr": "127.0.0.1"}, "at least as many ranks"),
        ({"nnodes": 2, "worker_use_ray": True}, "Ray finds the hosts"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(tiny, options, named):
    with pytest.raises(ValueError, match=named):
        start(tiny, **options)


@pytest.mark.parametrize(
    ("backend", "addresses"), [("cpu", set()), pytest.param("torch", {"127.0.0.1"}, marks=pytest.mark.slow)]
)
def test_one_host_opens_no_port_beyond_loopback(tiny, backend, addresses):
    with start(tiny, backend=backend, tensor_parallel_size=2, distributed_timeout_seconds=None):
        assert listening([psutil.Process(), *workers().values()]) == addresses


@pytest.mark.slow
def test_a_script_without_a_guard_or_torch_beside_a_stale_package(tiny, tmp_path, llm):
    (tmp_path / "torch.py").write_text("raise ImportError('not installed')")
    (tmp_path / "here/abreast").mkdir(parents=True)
    (tmp_path / "here/abreast/__init__.py").write_text("raise SystemExit('stale')")
    (tmp_path / "script.py").write_text(
        "import sys, abreast\nprint('once')\nsys.path.insert(0, '.')\n"
        "llm = abreast.LLM(sys.argv[1], tensor_parallel_size=2, generation_config='vllm')\n"
        "print(llm.generate('a', abreast.SamplingParams(seed=1))[0].outputs[0].token_ids)"
    )
    done = run([sys.executable, tmp_path / "script.py", tiny], cwd=tmp_path / "here", env={"PYTHONPATH": tmp_path})
    assert done.stdout == f"once\n{llm.generate('a', SamplingParams(seed=1))[0].outputs[0].token_ids}\n", done.stderr


def test_ranks_on_one_device_share_its_allowance(tmp_path):
    folder = write_config_only(tmp_path, max_position_embeddings=100_000_000)
    share = GIB / host.memory().total
    with start(folder, load_format="dummy", gpu_memory_utilization=share) as llm:
        plan = llm._engine.plan
    assert 0.75 * GIB < sum(plan.on_device(range(3)).values()) + plan.on_host + 4 * 128 * MIB <= GIB


BOUNDED = """
    import json, random, re, sys, psutil
    from abreast import LLM, AbreastError, SamplingParams

    options = dict(load_format="dummy", device="cpu", max_model_len=1024, tensor_parallel_size=2)
    options["skip_tokenizer_init"] = True
    try:
        LLM(sys.argv[1], max_memory="50MiB", **options)
    except AbreastError as error:
        limit = int(re.search(r'set max_memory="(\\d+)MiB"[,.]', str(error))[1]) << 20
    llm = LLM(sys.argv[1], max_memory=limit, **options)
    ids = [[random.randrange(152_000) for _ in range(1023)] for _ in range(4)]
    llm.generate(ids, SamplingParams(prompt_logprobs=5))
    family = [psutil.Process(), *psutil.Process().children()]
    peaks = [int(re.search(r"VmHWM:\\s+(\\d+)", open(f"/proc/{it.pid}/status").read())[1]) << 10 for it in family]
    print(json.dumps([limit, peaks]))
"""


@pytest.mark.slow
def test_max_memory_holds_for_each_process(tmp_path):
    limit, peaks = json.loads(python(BOUNDED, write_config_only(tmp_path, vocab_size=152_000, hidden_size=192)).stdout)
    assert len(peaks) == 3 and max(peaks) <= limit < 350 * MIB


@pytest.mark.parametrize(
    ("ranks", "quota", "expected"),
    [
        (1, 8, [range(8)]),
        (2, 8, [range(0, 8, 2), range(1, 8, 2)]),
        (3, 8, [[0, 2], [4, 6], [1, 3, 5, 7]]),
        (4, 4, [[0, 2], [4, 6], [1, 3], [5, 7]]),
        (3, 2, [[], [], []]),
    ],
)
def test_cores_are_shared_out_by_numa_node(monkeypatch, ranks, quota, expected):
    monkeypatch.setattr(host, "cores", lambda: [[core, core + 8] for core in range(8)])
    monkeypatch.setattr(host, "numa_node", lambda cpu: cpu % 2)
    monkeypatch.setattr(host, "default_threads", lambda: quota)
    shares = [allot(rank, ranks) for rank in range(ranks)]
    assert [set(share.cpus) for share in shares] == [{*own, *(core + 8 for core in own)} for own in expected]
    assert sum(share.threads for share in shares) == max(quota, ranks)
