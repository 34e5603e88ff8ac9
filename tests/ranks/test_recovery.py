"""A rank that dies or freezes costs a pause. The parent's death leaves nothing behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from abreast import LLM, AbreastError, SamplingParams
from abreast.runner.ranks import group
from abreast.system import polling

from support.checkpoints import edit_tensors
from support.engines import assert_idle, bits
from support.hosts import background
from support.processes import python
from support.ranks import PARAMS, PROMPTS, alive, eventually, sabotage, workers

LONG = SamplingParams(max_tokens=60, ignore_eos=True, seed=4, allowed_token_ids=list(range(97, 123)))


def start(folder, **options):
    return LLM(folder, **{"device": "cpu", "tensor_parallel_size": 2, "distributed_timeout_seconds": 4} | options)


@pytest.fixture(scope="module")
def expected(llm):
    return [bits(output) for output in llm.generate(PROMPTS, PARAMS)]


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.slow), 1])
@pytest.mark.parametrize(
    ("number", "said"), [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "no sign of life")]
)
def test_streams_go_on_with_the_same_text(tiny, capsys, rank, number, said):
    def streams(llm):
        unseeded = SamplingParams(**vars(LONG) | {"seed": None})
        return llm.stream("a" * 50, LONG), llm.stream("a" * 40, unseeded)

    with LLM(tiny, device="cpu", seed=9) as single:
        whole = list(map("".join, streams(single)))
    with start(tiny, seed=9) as llm:
        pair, old = streams(llm), workers()
        heads = ["".join(next(stream) for _ in range(10)) for stream in pair]
        old[rank].send_signal(number)
        assert [head + "".join(stream) for head, stream in zip(heads, pair, strict=True)] == whole
        assert not any(map(alive, old.values())) and len(workers()) == 2
        assert_idle(llm)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "Restarting" in line]
    assert f"Rank {rank} on" in line and said in line


@pytest.mark.slow
def test_a_death_is_not_blamed_on_the_rank_that_gloo_tells_first(tiny, capsys):
    with start(tiny, backend="torch", distributed_timeout_seconds=None) as llm:
        stream = llm.stream("a", LONG)
        head = next(stream)
        threading.Timer(0.02, workers()[1].kill).start()
        assert len(head + "".join(stream)) == 60 and llm.generate("a", LONG)[0].finished
    assert "Rank 1 on" in capsys.readouterr().err.partition("Restarting")[0].splitlines()[-1]


@pytest.mark.parametrize(
    ("fault", "said"),
    [("crashes_in_a_step", "status 7"), pytest.param("hangs_in_a_step", "no progress", marks=pytest.mark.slow)],
)
def test_a_batch_keeps_its_bits(tiny, expected, monkeypatch, tmp_path, capsys, fault, said):
    sabotage(monkeypatch, 1, fault, once=tmp_path / "done")
    with start(tiny, max_num_batched_tokens=64, distributed_timeout_seconds=2) as llm:
        assert [bits(output) for output in llm.generate(PROMPTS, PARAMS)] == expected
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "Restarting" in line]
    assert line.startswith("abreast: Rank 1 on") and said in line


@pytest.mark.slow
def test_a_death_while_idle_leaves_no_stale_prefix(tiny, expected):
    with start(tiny) as llm:
        llm.generate(PROMPTS, PARAMS)
        workers()[0].kill()
        assert [bits(output) for output in llm.generate(PROMPTS, PARAMS)] == expected


@pytest.mark.slow
def test_a_long_step_is_no_false_alarm(tiny, monkeypatch, capsys):
    sabotage(monkeypatch, 1, "computes_for_long")
    with start(tiny, distributed_timeout_seconds=2) as llm:
        assert llm.generate("a")[0].finished
    assert "Restarting" not in capsys.readouterr().err


def test_an_exception_in_a_step_arrives_as_itself_and_the_next_call_works(tiny, expected, monkeypatch, tmp_path):
    sabotage(monkeypatch, 1, "raises_in_a_step", once=tmp_path / "done")
    with start(tiny) as llm:
        with pytest.raises(KeyError) as caught:
            llm.generate(PROMPTS, PARAMS)
        assert caught.value.args == ("layer", 7) and "Rank 1 on" in str(caught.value.__cause__)
        assert [bits(output) for output in llm.generate(PROMPTS, PARAMS)] == expected


@pytest.mark.slow
def test_repeated_failures_end_with_an_error_that_keeps_what_was_done(tiny, monkeypatch, capsys):
    sabotage(monkeypatch, 1, "crashes_in_a_step")
    with start(tiny) as llm:
        with pytest.raises(AbreastError, match=r"failed 4 times.*Rank 1 on .*status 7") as caught:
            llm.generate(["a", "b"], [SamplingParams(max_tokens=1), LONG])
        assert [output.outputs[0].finish_reason for output in caught.value.outputs] == ["length", "error"]
        assert not workers() and capsys.readouterr().err.count("Restarting") == 3
        with pytest.raises(AbreastError, match="failed 4 times"):
            list(llm.stream("a"))


@pytest.mark.slow
def test_failures_far_apart_do_not_add_up(tiny, monkeypatch):
    with start(tiny) as llm:
        for failure in range(1, group.MOST_RESTARTS + 2):
            monkeypatch.setattr(polling, "clock", lambda later=601 * failure: time.monotonic() + later)
            workers()[1].kill()
            assert llm.generate("a")[0].finished


@pytest.mark.slow
def test_a_restart_does_not_go_on_with_other_weights(folder):
    with start(folder) as llm:
        edit_tensors(folder, lambda tensors: [tensor.mul_(2) for tensor in tensors.values()])
        workers()[0].kill()
        with pytest.raises(AbreastError, match=r"SIGKILL.*could not be restarted.*checkpoint is"):
            llm.generate("a")


@pytest.mark.slow
def test_a_restart_notices_a_change_that_the_samples_of_the_weights_miss(folder):
    with start(folder) as llm:
        edit_tensors(
            folder, lambda tensors: [it[len(it) // 4].mul_(2) for name, it in tensors.items() if "up_" in name]
        )
        workers()[0].kill()
        with pytest.raises(AbreastError, match=r"could not be restarted.*has changed since the model was opened"):
            llm.generate("a")


@pytest.mark.slow
def test_ctrl_c_reaches_the_workers_too_and_harms_nothing(tiny, expected):
    with start(tiny) as llm:
        before = workers()
        for delay in (0.011, 0.023, 0.037, 0.05):
            gc.collect()  # Python drops an interrupt that lands in a finalizer, such as that of the last call's bar
            threading.Timer(delay, lambda: [it.send_signal(2) for it in (*before.values(), psutil.Process())]).start()
            with pytest.raises(KeyboardInterrupt):
                llm.generate(["a"] * 500, SamplingParams(max_tokens=1000, ignore_eos=True), use_tqdm=False)
        assert [bits(output) for output in llm.generate(PROMPTS, PARAMS)] == expected and workers() == before


PARENT = """
import sys
from abreast import LLM, SamplingParams
from abreast.runner.ranks import launcher
if sys.argv[2] == "loading":
    launcher.WORKER = "support.faulty_worker"
llm = LLM(sys.argv[1], device="cpu", tensor_parallel_size=2)
llm.generate("a")
open(sys.argv[3], "w").close()
while True:
    llm.generate(["a"] * 50, SamplingParams(max_tokens=900, ignore_eos=True))
"""


@pytest.mark.parametrize(
    "moment",
    [*(pytest.param(moment, marks=pytest.mark.slow) for moment in ("loading", "generating")), "with a frozen worker"],
)
def test_a_killed_parent_leaves_no_worker_and_no_segment(tiny, tmp_path, moment):
    mark, segments = tmp_path / "mark", set(os.listdir("/dev/shm"))
    env = {"FAULT": '[0, "hangs_loading", null]', "HUNG": mark, "PYTHONPATH": Path(__file__).parent.parent}
    with background([sys.executable, "-c", PARENT, tiny, moment, mark], env, stderr=subprocess.DEVNULL) as parent:
        eventually(mark.exists)
        before = workers(psutil.Process(parent.pid))
        if "frozen" in moment:
            before[1].suspend()
        parent.kill()
        eventually(lambda: not any(map(alive, before.values())), 5)
    assert len(before) == 2 and set(os.listdir("/dev/shm")) == segments


@pytest.mark.slow
def test_a_forked_child_is_refused_and_harms_nothing(tiny):
    script = """
        import os, sys
        from abreast import LLM, AbreastError, SamplingParams

        os.close(0)
        llm, greedy = LLM(sys.argv[1], device="cpu", tensor_parallel_size=2), SamplingParams(temperature=0, logprobs=1)
        before = llm.generate("a" * 50, greedy)[0].outputs
        if os.fork() == 0:
            try:
                llm.generate("b" * 50, greedy)
            except AbreastError as error:
                print(error)
            llm.close()
            sys.exit()
        os.wait()
        print(llm.generate("a" * 50, greedy)[0].outputs == before)
    """
    done = python(script, tiny)
    assert done.stdout.endswith("make a new LLM.\nTrue\n") and "Restarting" not in done.stderr


@pytest.mark.slow
def test_a_restart_keeps_its_environment_and_survives_the_users_own_exception(tiny, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    with start(tiny) as llm:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
        workers()[0].kill()
        with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="my alarm"):
            patch.setattr(group.RankGroup, "load", Mock(side_effect=TimeoutError("my alarm")))
            llm.generate("a")
        assert llm.generate("a")[0].finished
        assert [worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in workers().values()] == ["2,3"] * 2
