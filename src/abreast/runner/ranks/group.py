"""The ranks as one executor: started, checked, loaded, and restarted when one of them fails."""

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from abreast.backends.base import Executor, Info, Limits, StateLost
from abreast.core.errors import AbreastError, RankError, one_line
from abreast.core.notices import notice, progress
from abreast.core.step import Picked, Step
from abreast.distributed.transport import name_ranks
from abreast.options.config import EngineConfig
from abreast.runner.ceilings import Site
from abreast.runner.model import Model
from abreast.runner.ranks import preflight, steps
from abreast.runner.ranks.exceptions import RemoteTraceback
from abreast.runner.ranks.launcher import Launcher
from abreast.runner.ranks.shares import describe_stages, stage_ranks
from abreast.runner.ranks.workers import Call, Phase, RankLost, RankTimeout, Workers
from abreast.system import polling
from abreast.system.host import Memory
from abreast.weights.adapter import Layers

MOST_RESTARTS = 3
_RESET_SECONDS = 600.0
"""After this long without a failure, the earlier ones no longer count."""
_SLOW_SILENCE, _SLOW_STALL = 30.0, 300.0
"""The shortest deadlines while libraries load and kernels compile, which can block a healthy process for long."""
_CALLER = "what the caller's process started with"


class _StepInFlight(Future[Picked]):
    """No thread watches the ranks. Whoever asks for the result reads their replies, and judges their deadlines."""

    def __init__(self, wait: Callable[[], Picked]) -> None:
        super().__init__()
        self._wait = wait

    def result(self, timeout: float | None = None) -> Picked:
        if not self.done():
            self.set_result(self._wait())
        return super().result()


class RankGroup(Executor):
    def __init__(self, config: EngineConfig, model: Model, launcher: Launcher) -> None:
        self._config, self._model, self._launcher = config, model, launcher
        self._whose = f"Replica {launcher.replica}: " if config.data_parallel_size > 1 else ""
        """Starts a notice, since ranks count from 0 in each replica."""
        self.depth = config.pipeline_parallel_size
        self._last_stage = stage_ranks(config, config.pipeline_parallel_size - 1)
        self._timeout = timeout = config.distributed_timeout_seconds
        self._stepping = Phase("running a step", timeout / 4, timeout)
        self.facts = preflight.model_facts(model, config)
        self._workers: Workers | None = None
        """Set once they have loaded their weights."""
        self._stamps: dict[tuple[int, str], str | None] = {}
        """Of the checkpoint's files, by rank and host."""
        self._notices: set[str] = set()
        self._failures: list[str] = []
        self._healthy_since = polling.clock()
        self._owner = os.getpid()
        self._finalizer = weakref.finalize(self, _close, launcher, self._owner)

    def stalled_for(self, began: float) -> float:
        """Every wait here has a deadline of its own, after which the ranks are restarted or given up."""
        return 0.0

    def start(self, dry_run: bool = False) -> None:
        """Up to where the memory plan can be made."""
        members = self._launcher.start(self._model)
        self._starting = Workers(members, self._launcher.exit_reason, self._notices)
        registered = [message.fields for message in self._starting.wait(self._slow("starting"))]
        for worker, own in zip(members, registered, strict=True):
            label = f"Rank {worker}, run from {own['package']},"
            preflight.compare(self.facts, _CALLER, {label: {"Abreast's code": own["code"]}}, "starting")

        cores = [each["cores"] for each in registered]
        shares = [self._launcher.core_share(cores[:n].count(own), cores.count(own)) for n, own in enumerate(cores)]
        inspected = self._call_and_compare("inspecting the host and the checkpoint", "inspect", shares)
        for worker, own in zip(members, inspected, strict=True):  # the facts hold only samples of the weights
            if self._stamps.setdefault((worker.rank, worker.host), own["stamp"]) != own["stamp"]:
                raise RankError(f"The checkpoint on {worker.host} has changed since the model was opened.")
        if len(members) > 1:
            self._connect(inspected[0]["store"])
        fields = {"sampleable": self._model.sampleable, "dry_run": dry_run, "adapters": self._model.adapters.room}
        replies = self._call_and_compare("compiling and self-testing kernels", "prepare", fields)
        self.sites = [_site(reply["site"], worker.host) for worker, reply in zip(members, replies, strict=True)]
        info, ranks = Info(*replies[0]["info"]), f"{len(replies)} {'ranks' if len(replies) > 1 else 'rank'}"
        summary = f"{ranks} of {info.summary}{describe_stages(self._config, self._model.program)}"
        self.info = info._replace(summary=summary)

    def _slow(self, doing: str) -> Phase:
        timeout, advice = self._timeout, "Check that host's disk, memory and network."
        return Phase(doing, max(timeout, _SLOW_SILENCE), max(timeout, _SLOW_STALL), advice, collective=False)

    def _call_and_compare(self, doing: str, command: str, fields: Any) -> list[dict[str, Any]]:
        """The facts in the replies must agree with ours, and with each other."""
        style: dict[str, Any] = {"leave": False, "miniters": 0, "mininterval": 1, "bar_format": "{desc}: {elapsed}"}
        with progress(f"ranks are {doing}", 1, delay=3, **style) as bar:
            replies = self._starting.call(self._slow(doing), command, fields, on_tick=lambda: bar.update(0))
        members = self._starting.members
        facts = {f"Rank {worker}": replies[worker.rank].fields["facts"] for worker in members}
        preflight.compare(self.facts, _CALLER, facts, doing)
        for worker in members[:: self._config.tensor_parallel_size]:  # some facts are those of one stage
            preflight.compare(facts[f"Rank {worker}"], f"rank {worker}", facts, doing)
        for own in facts.values():
            self.facts = own | self.facts  # a restart must give the same bits
        return [reply.fields for reply in replies]

    def _connect(self, store: Any) -> None:
        timeout, members = self._timeout, self._starting.members
        firewall = "Open all TCP ports between the hosts, or name their interface in GLOO_ or NCCL_SOCKET_IFNAME."
        joining = Phase("connecting to the other ranks", timeout, timeout, firewall)
        link = self._starting.call(joining, "connect", {"store": store})[0].fields
        phase = Phase(f"testing an all-gather over {link['transport']}", timeout, timeout, link["advice"])
        results = [reply.fields for reply in self._starting.call(phase, "test_link")]
        for worker, result in zip(members, results, strict=True):
            if senders := " and ".join(f"rank {members[rank]}" for rank in result["wrong"]):
                raise RankError(f"Rank {worker} got wrong bytes from {senders} while {phase.doing}. {phase.advice}")
        hosts = dict.fromkeys(worker.host for worker in members)
        places = "; ".join(f"{name_ranks([m.rank for m in members if m.host == host])} on {host}" for host in hosts)
        kinds = {"within": f"over {link['within']}", "after": f"between two stages, over {link['transport']},"}
        said = f"{self._whose}{places}."
        for kind, where in kinds.items():
            if times := [result[kind] for result in results if kind in result]:
                small, large = (1000 * max(each[size] for each in times) for size in ("small", "large"))
                said += f" An all-gather {where} takes {small:.2f} ms for 1 KiB, and {large:.1f} ms for 1 MiB."
        if not self._failures:
            notice(said)

    def scratch_bytes(self, limits: Limits) -> list[int]:
        replies = self._starting.call(self._slow("planning memory"), "scratch", dataclasses.asdict(limits))
        return [reply.fields["bytes"] for reply in replies]

    def load(self, limits: Limits) -> None:
        self.limits, workers = limits, self._starting
        total = sum(site.weights for site in self.sites)
        with progress("loading weights", total, unit="B", unit_scale=True, delay=2, leave=False) as bar:

            def show() -> None:
                bar.update(max(0, min(total, sum(it.heartbeat.get("done", 0) for it in workers.members)) - bar.n))

            replies = workers.call(self._slow("loading its weights"), "load", dataclasses.asdict(limits), on_tick=show)
        self.weights_mapped = all(reply.fields["mapped"] for reply in replies)
        self._workers, self._healthy_since = workers, polling.clock()

    def ping(self) -> None:
        """Between steps. Ranks that were lost are restarted, and a new loss raises ``StateLost``."""
        with self._loaded() as workers:
            workers.call(self._stepping._replace(doing="idle"), "ping")

    def load_adapter(self, slot: int, layers: Layers) -> None:
        for fields, blobs in steps.pack_adapter(slot, layers):
            with self._loaded() as workers:
                workers.call(self._slow("loading an adapter"), "adapter", fields, blobs)

    def run(self, step: Step) -> Picked:
        return self._send(step)()

    def submit(self, step: Step) -> "Future[Picked]":
        return _StepInFlight(self._send(step)) if self.depth > 1 else super().submit(step)

    def _send(self, step: Step) -> Callable[[], Picked]:
        """All stages get the step at once, and only its activations pass between them. Returns the wait for it."""
        earlier, last = self._last_stage.start, len(self._last_stage)
        contents = [steps.pack(steps.without_picks(step))] * earlier if earlier else []
        with self._loaded() as workers:
            call = workers.send(self._stepping, "step", contents + [steps.pack(step)] * last)
        return lambda: Picked(np.frombuffer(self._words(workers, call), np.int32), Picked.layout(step.picks))

    def _words(self, workers: Workers, call: Call) -> memoryview:
        if workers is not self._workers:
            raise StateLost
        with self._loaded():
            return workers.finish(call)[self._last_stage.start].blobs[0]

    @contextlib.contextmanager
    def _loaded(self) -> Iterator[Workers]:
        """The ranks, which are restarted first if they were lost. A failure within discards them."""
        if os.getpid() != self._owner:  # its steps would overwrite pages that the parent's scheduler trusts
            self.fault = "The ranks belong to the process that made this LLM. In a forked child, make a new LLM."
        if self.fault:
            raise StateLost
        workers = self._workers or self._restart()
        if not workers.usable:
            self._discard_workers()
            raise StateLost
        try:
            yield workers
        except RankLost as error:
            self._record_failure(error)
            raise StateLost from None
        except Exception:
            if not workers.usable:  # a worker's own exception, rather than one from a signal handler during the wait
                self._discard_workers()
            raise

    def _discard_workers(self) -> None:
        self.state_lost, self._workers = True, None
        self._launcher.stop()

    def _record_failure(self, error: RankLost) -> None:
        if not self._finalizer.alive:
            self.fault = "The ranks were ended, since the program is exiting."
            raise StateLost
        if self._workers and polling.clock() - self._healthy_since > _RESET_SECONDS:
            self._failures.clear()
        self._failures.append(str(error))
        self._discard_workers()
        if len(self._failures) > MOST_RESTARTS:
            self._give_up(f"The ranks failed {len(self._failures)} times, and were given up. The last time: {error}")
        count = f"{len(self._failures)} of {MOST_RESTARTS}"
        notice(f"{self._whose}{error} Restarting the ranks ({count}); open requests will go on.")

    def _restart(self) -> Workers:
        while self._workers is None:
            self._launcher.stop()  # Ctrl-C may have cut the last restart short
            try:
                self.start()
                self.load(self.limits)
            except Exception as error:
                if isinstance(error, RankLost) and not isinstance(error, RankTimeout):
                    self._record_failure(error)
                elif not isinstance(error, AbreastError) and not isinstance(error.__cause__, RemoteTraceback):
                    raise  # from a signal handler of the user's. The next step tries again.
                else:
                    reason = error if isinstance(error, AbreastError) else f"{type(error).__name__}: {one_line(error)}."
                    self._give_up(" ".join([*self._failures[-1:], f"The ranks could not be restarted: {reason}"]))
        return self._workers

    def _give_up(self, reason: str) -> None:
        self.fault = f"{reason} Once that is fixed, start the model again."
        self.close(self.fault)
        raise StateLost

    def close(self, fault: str | None = None) -> None:
        self._workers = None
        if self._finalizer.detach() and os.getpid() == self._owner:
            self._launcher.close(fault)


def _close(launcher: Launcher, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's ranks alone
        launcher.close()


def _site(fields: dict[str, Any], host: str) -> Site:
    memories: dict[str, Any] = {name: fields[name] and Memory(**fields[name]) for name in ("memory", "device")}
    return dataclasses.replace(Site(**fields | memories), host=host)
