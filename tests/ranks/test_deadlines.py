"""The deadlines of the caller's process, at their default lengths, with scripted workers and an injected clock."""

import socket

import pytest

from abreast.core.errors import RankError
from abreast.distributed import network
from abreast.distributed.transport import PeerLost
from abreast.options.config import EngineConfig
from abreast.runner.ranks.channel import Channel, Listener, Message
from abreast.runner.ranks.exceptions import describe_exception
from abreast.runner.ranks.launcher import LocalLauncher
from abreast.runner.ranks.workers import Phase, RankLost, RankTimeout, Worker, Workers
from abreast.system import polling

STEP = Phase("running a step", silence=15, stall=60)
TICK = 0.5


class Scripted:
    """Three workers. At each reading of the clock, time moves on and each sends what its script gives for that time."""

    def __init__(self, monkeypatch, *scripts, exits=None):
        self.now, self.scripts, self.tick = 0.0, list(scripts), TICK
        pairs = [socket.socketpair() for _ in scripts]
        self.ends = [Channel(theirs) for _, theirs in pairs]
        registered = Message("register", {}, [])
        members = [Worker(rank, f"host{rank}", Channel(ours), registered) for rank, (ours, _) in enumerate(pairs)]
        self.workers = Workers(members, lambda rank, wait: (exits or {}).get(rank), set())
        monkeypatch.setattr(polling, "clock", self.clock)

    def clock(self):
        self.now += self.tick
        assert self.now < 2000 * self.tick, "no deadline passed"
        for rank, (end, script) in enumerate(zip(self.ends, self.scripts, strict=True)):
            if (message := script(self.now)) == "dies":
                end.close()
            elif message:
                end.send(*message)
                if message[0] == "done":  # a worker answers a command once
                    self.scripts[rank] = frozen
        return self.now

    def call(self, phase=STEP):
        return self.workers.call(phase, "step")


def stuck_at(done, **more):
    return lambda now: ("heartbeat", {"done": done, **more})


def working(now):
    return "heartbeat", {"done": now}


def until(seconds, script, then):
    return lambda now: script(now) if now < seconds else then


def frozen(now):
    return None


def test_a_silent_rank_is_named_after_a_quarter_of_the_time_out(monkeypatch):
    ranks = Scripted(monkeypatch, working, until(10, working, None), working)
    with pytest.raises(RankTimeout, match=r"^Rank 1 on host1 gave no sign of life for 15 s while running a step"):
        ranks.call()
    assert ranks.now == pytest.approx(25, abs=2)


def test_a_stall_is_blamed_on_the_ranks_that_have_done_least(monkeypatch):
    ranks = Scripted(monkeypatch, stuck_at(2), stuck_at(3), stuck_at(2))
    named = r"^Rank 0 on host0 and rank 2 on host2 made no progress for 60 s while running a step, and the other ranks"
    with pytest.raises(RankTimeout, match=named):
        ranks.call()
    assert ranks.now == pytest.approx(60, abs=3)


def test_a_stall_in_a_pipeline_is_blamed_on_the_first_stage_that_waits_for_no_other(monkeypatch):
    scripts = stuck_at(0, stage=0, waiting=True), stuck_at(8, stage=1), stuck_at(0, stage=2)
    with pytest.raises(RankTimeout, match=r"^Rank 1 on host1 made no progress for 60 s"):
        Scripted(monkeypatch, *scripts).call()


def test_only_the_ranks_that_owe_the_oldest_step_are_blamed(monkeypatch):
    def goes_on_to_the_second(now):
        return ("done", {}) if now == 2 else ("heartbeat", {"done": 0, "stage": 0})

    ranks = Scripted(monkeypatch, goes_on_to_the_second, stuck_at(4, stage=1)).workers
    _, second = (ranks.send(STEP, "step", [({}, ())] * 2) for _ in range(2))
    with pytest.raises(RankTimeout, match=r"^Rank 1 on host1 made no progress for 60 s"):
        ranks.finish(second)


def test_ranks_that_do_not_wait_for_each_other_are_all_named(monkeypatch):
    ranks = Scripted(monkeypatch, stuck_at(1), stuck_at(9), stuck_at(5))
    with pytest.raises(RankTimeout, match=r"^Rank 0 .* and rank 1 .* and rank 2 .* while loading\. Check the disk\."):
        ranks.call(Phase("loading", 30, 300, "Check the disk.", collective=False))


def test_in_a_stall_a_rank_that_has_fallen_silent_is_blamed_though_it_is_not_behind(monkeypatch):
    ranks = Scripted(monkeypatch, stuck_at(2), until(50, stuck_at(3), None), stuck_at(3))
    with pytest.raises(RankTimeout, match=r"^Rank 1 on host1 gave no sign of life"):
        ranks.call()
    assert ranks.now < 50 + STEP.silence


def test_a_rank_that_computes_gets_ten_times_as_long(monkeypatch):
    ranks = Scripted(monkeypatch, stuck_at(3), stuck_at(2, busy=True), stuck_at(3))
    with pytest.raises(RankTimeout, match=r"^Rank 1 on host1 made no progress for 600 s"):
        ranks.call()
    assert ranks.now == pytest.approx(600, abs=3)


def test_progress_on_one_rank_keeps_a_long_wait_alive(monkeypatch):
    scripts = [
        until(200, script, ("done", {"rank": n})) for n, script in enumerate((stuck_at(1), working, stuck_at(1)))
    ]
    assert [reply.fields["rank"] for reply in Scripted(monkeypatch, *scripts).call()] == [0, 1, 2]


def test_time_spent_suspended_does_not_count(monkeypatch):
    ranks = Scripted(monkeypatch, *(until(5 * 3600, script, ("done", {})) for script in (working, frozen, frozen)))
    ranks.tick = 3600
    assert len(ranks.call()) == 3


def test_a_rank_that_lost_a_peer_is_blamed_only_if_no_other_fails(monkeypatch):
    lost = until(3, working, ("failed", describe_exception(PeerLost("rank 2 has ended"))))
    ranks = Scripted(monkeypatch, lost, working, until(3.5, working, "dies"), exits={2: "it was killed by SIGKILL"})
    ranks.tick = 0.05
    with pytest.raises(RankLost, match=r"^Rank 2 on host2 was lost while running a step: it was killed by SIGKILL"):
        ranks.call()
    assert not ranks.workers.usable
    with pytest.raises(RankLost, match=r"^Rank 0 on host0, while running a step: rank 2 has ended"):
        Scripted(monkeypatch, lost, working, working).call()


def test_a_notice_from_every_rank_is_shown_once(monkeypatch, capsys):
    script = until(3, lambda now: ("notice", {"text": "portable kernels are used."}), ("done", {}))
    Scripted(monkeypatch, script, script, script).call()
    assert capsys.readouterr().err.count("portable kernels are used.") == 1


def test_only_a_worker_with_the_token_joins_and_one_that_does_not_is_named(monkeypatch):
    launcher = LocalLauncher(EngineConfig(model="unused", device="cpu", tensor_parallel_size=2))
    monkeypatch.setattr(launcher, "exit_reason", lambda rank, wait: None)
    monkeypatch.setattr(polling, "clock", iter(range(0, 1000, 5)).__next__)
    listener = Listener((network.LOOPBACK, 0), 60)
    clients = [Channel(socket.create_connection(listener.address, 30)) for _ in range(2)]
    for rank, token in enumerate(["secret", "stale"]):
        clients[rank].send("register", {"rank": rank, "token": token, "host": "a", "address": network.LOOPBACK})
    with pytest.raises(RankError, match=r"^Rank 1 on second did not join within 60 s while starting"):
        launcher._accept_workers(listener, ["first", "second"], "secret")
    with pytest.raises(ConnectionError):
        clients[1].receive()
    launcher.stop()
    listener.close()
