"""The doctor's verdict is the start's."""

import json
import re

import pytest

from abreast import LLM, AbreastError
from abreast.cli.main import main

from support.checkpoints import shards, write_config_only
from support.processes import abreast, python, refusal
from support.ranks import sabotage, workers

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 32000}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 4096}


@pytest.fixture
def doctor(capsys):
    def run(*arguments):
        status = main(["doctor", *map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        report = json.loads(out)
        assert report["starts"] == (status == 0) and "abreast:" not in err
        assert all(finding["fix"] for finding in report["findings"] if finding["status"] != "ok")
        assert not workers()
        return report["starts"], report["findings"]

    return run


def only(findings, check, status="ok"):
    return " ".join(f"{it['detail']} {it['fix']}" for it in findings if (it["check"], it["status"]) == (check, status))


def test_a_sound_model_passes_every_check(doctor, tiny):
    starts, findings = doctor(tiny, "-tp", 2, "--device", "cpu")
    checks = [
        "package",
        "cpu",
        "memory",
        "gpu",
        "compiler",
        "/dev/shm",
        "network",
        "checkpoint",
        "ranks",
        "kernels",
        "plan",
    ]
    assert starts and list(dict.fromkeys(it["check"] for it in findings)) == checks
    assert re.search(r"all-gather over shared memory takes [\d.]+ ms", only(findings, "ranks"))
    assert re.search(r"Rank 0: weights .* Rank 1: weights", only(findings, "plan"))


def test_no_weight_is_read(doctor, folder, monkeypatch):
    from abreast.checkpoint.stored import StoredWeights

    monkeypatch.setattr(StoredWeights, "blocks", None)
    assert doctor(folder, "--device", "cpu", "-q", "int4")[0]


@pytest.mark.parametrize(
    ("options", "check"),
    [
        ({}, "checkpoint"),
        ({"max_memory": "1MiB"}, "plan"),
        ({"tensor_parallel_size": 7}, "checkpoint"),
        ({"device": "cuda:9"}, "kernels"),
    ],
)
def test_a_failure_is_the_engines_own_error(doctor, folder, options, check):
    if not options:
        shards(folder)[1].write_bytes(shards(folder)[1].read_bytes()[:-100])
    with pytest.raises(AbreastError) as caught:
        LLM(folder, **options)
    starts, findings = doctor(folder, *(f"--{name}={value}" for name, value in options.items()))
    assert not starts and re.sub(r"\d+", "", only(findings, check, "failure")) == re.sub(r"\d+", "", str(caught.value))


def test_a_rank_that_sends_wrong_bytes_is_named(doctor, tiny, monkeypatch):
    sabotage(monkeypatch, 1, "sends_wrong_bytes")
    starts, findings = doctor(tiny, "-tp", 2, "--device", "cpu")
    assert not starts and "wrong bytes from rank 1" in only(findings, "ranks", "failure")


def test_without_a_model_the_machine_is_checked(doctor, tmp_path, monkeypatch):
    (tmp_path / "abreast").mkdir()
    for name in ("abreast/__init__.py", "torch.py"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "nowhere0")
    starts, findings = doctor("--device", "cpu", "--num-threads", 111)
    assert starts and "passed its self-test: cpu" in only(findings, "kernels")
    assert all(str(tmp_path / name) in only(findings, "package", "warning") for name in ("abreast", "torch.py"))
    assert "nowhere0 names no network interface" in only(findings, "network", "warning")
    assert "Leave out num_threads" in only(findings, "cpu", "warning")


def test_assumed_gpus(doctor, tmp_path):
    model = write_config_only(tmp_path, **LLAMA_70B), "--load-format", "dummy"
    starts, findings = doctor(*model, "--assume", "8x24GB")
    assert starts and not only(findings, "plan", "warning")
    weights = [float(size) for size in re.findall(r"Rank \d: weights ([\d.]+) GiB", only(findings, "plan"))]
    assert len(weights) == 8 and sum(weights) == pytest.approx(68.98e9 * 2 / 2**30, rel=0.002)
    starts, findings = doctor(*model, "--assume", "2x24GiB", "-q", "int4", "--max-model-len", 2048)
    assert starts and not only(findings, "plan", "warning")
    starts, findings = doctor(*model, "--assume", "1x2GiB")
    assert not starts and "an assumed GPU" in only(findings, "plan", "failure")


def test_replicas_share_out_the_assumed_gpus(doctor, tmp_path):
    def shares(gpus, *flags):
        starts, findings = doctor(model, "--load-format", "dummy", "--assume", f"{gpus}x80GiB", *flags)
        assert starts
        return dict(it["detail"].split(": ") for it in findings if it["detail"].startswith(("Rank", "Replica")))

    model = write_config_only(tmp_path, **LLAMA_70B)
    one = shares(2, "--max-model-len", 2048)
    assert list(one) == ["Rank 0", "Rank 1"]
    two = shares(4, "--max-model-len", 2048, "-dp", 2)
    assert two == {f"{rank} of replica {replica}": share for replica in (0, 1) for rank, share in one.items()}
    assert list(shares(2, "-q", "int4", "-dp", 2)) == ["Replica 0", "Replica 1"]


def test_a_small_model_fills_an_assumed_gpu(doctor, tmp_path):
    smollm2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    smollm2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "max_position_embeddings": 8192}
    _, findings = doctor(write_config_only(tmp_path, **smollm2), "--load-format", "dummy", "--assume", "1x24GiB")
    line = re.search(r"= ([\d.]+ GiB) of \1; the KV cache holds (\d+) tokens", only(findings, "plan"))
    assert int(line[2]) > 600_000


def test_float16_is_refused_on_assumed_gpus_too_for_a_model_that_overflows_it(doctor, tmp_path):
    model = write_config_only(tmp_path, model_type="gemma2"), "--load-format", "dummy", "--assume", "1x24GiB"
    assert doctor(*model)[0]
    starts, findings = doctor(*model, "--dtype", "float16")
    assert not starts and "65504" in only(findings, "checkpoint", "failure")


def test_assuming_needs_no_torch(tiny):
    script = "import sys; sys.modules['torch'] = None; from abreast.cli.main import main; sys.exit(main(sys.argv[1:]))"
    assert python(script, "doctor", tiny, "--assume", "2x80GiB").stdout.endswith("would start on those GPUs.\n")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--assume 4x24GiB", "Name one"),
        ("gpt2 --assume 0x1GiB", "such as 4x24GiB"),
        ("gpt2 --assume 1x8G -tp 2", "assume more"),
        ("gpt2 --assume 2x8G -tp 2 -dp 2", "tensor_parallel_size=2 and data_parallel_size=2 there are 4 ranks"),
    ],
)
def test_bad_assumptions(flags, said):
    assert said in refusal(abreast("doctor", *flags.split()))
