"""The ranks as one backend: started, checked, loaded, and started anew when one of them fails."""

import dataclasses
import os
import time
import weakref
from typing import Any

import numpy as np

from abreast.backends.base import Limits
from abreast.core.errors import AbreastError, RankError, one_line
from abreast.core.notices import notice, progress
from abreast.core.step import Picked, Step
from abreast.distributed.transport import name_ranks
from abreast.options.config import EngineConfig
from abreast.runner.ceilings import Site
from abreast.runner.model import Model
from abreast.runner.ranks import preflight, steps
from abreast.runner.ranks.crew import Crew, Phase, RankLate, RankLost
from abreast.runner.ranks.faults import RemoteTraceback
from abreast.runner.ranks.launcher import Launcher
from abreast.system.children import package_digest
from abreast.system.host import Memory

MOST_RESTARTS = 3
_FORGIVEN = 600.0
"""Seconds after a restart, when the failures before it no longer count."""
_SLOW_SILENCE, _SLOW_STALL = 30.0, 300.0
"""The least deadlines while libraries load and kernels compile, which can hold a healthy process for long."""
_CALLER = "what the caller's process started with"


class StepLost(Exception):
    """The step was not run, and the cache is gone. The next one will find new ranks."""


class GaveUp(RankError):
    """The ranks failed too often, or could not be started again."""


class RankGroup:
    def __init__(self, config: EngineConfig, model: Model, launcher: Launcher) -> None:
        self.cache_lost = False
        """For the engine to see and clear."""
        self.fault: str | None = None
        """Why it has given up."""
        self._model, self._launcher = model, launcher
        self._timeout = timeout = config.distributed_timeout_seconds
        self._stepping = Phase("running a step", timeout / 4, timeout)
        self._facts = preflight.model_facts(model, config) | {"Abreast's code": package_digest()}
        self._crew: Crew | None = None
        """Once it has loaded."""
        self._said: set[str] = set()
        self._failures: list[str] = []
        self._well_since = time.monotonic()
        self._owner = os.getpid()
        self._finalizer = weakref.finalize(self, _close, launcher, self._owner)

    @property
    def moved(self) -> float:
        """Every wait here has a deadline of its own, after which the ranks are restarted or given up."""
        return time.monotonic()

    def start(self) -> None:
        """Up to where the memory plan can be made."""
        said = self._said

        def say_once(text: str, fix: str) -> None:
            if text not in said:
                said.add(text)
                notice(text, fix)

        crew = self._starting = Crew(self._launcher.start(self._model), say_once)
        hellos = [message.fields for message in crew.wait(self._slow("starting"))]
        codes = [
            (f"{member.label}, run from {hello['package']},", {"Abreast's code": hello["code"]})
            for member, hello in zip(crew.members, hellos, strict=True)
        ]
        preflight.compare(self._facts, _CALLER, codes, "starting")

        cores = [hello["cores"] for hello in hellos]
        seats = [{"index": cores[:rank].count(own), "neighbours": cores.count(own)} for rank, own in enumerate(cores)]
        meeting = self._survey(crew, "inspecting the host and the checkpoint", "inspect", seats)[0]["store"]
        if len(crew.members) > 1:
            link = self._connect(crew, meeting)
            if not self._failures:
                notice(link)
        replies = self._survey(
            crew, "compiling and checking kernels", "prepare", {"sampleable": self._model.sampleable}
        )
        self.sites = [_site(reply["site"], member.host) for member, reply in zip(crew.members, replies, strict=True)]
        self.summary = f"{len(replies)} rank{'s' * (len(replies) > 1)} of {replies[0]['summary']}"
        self.method: str = replies[0]["method"]
        self.overflow_advice: str = replies[0]["overflow_advice"]
        self.drafts_pay: bool = replies[0]["drafts_pay"]

    def _slow(self, doing: str) -> Phase:
        timeout, advice = self._timeout, "Check that host's disk, memory and network."
        return Phase(doing, max(timeout, _SLOW_SILENCE), max(timeout, _SLOW_STALL), advice, together=False)

    def _survey(self, crew: Crew, doing: str, command: str, fields: Any) -> list[dict[str, Any]]:
        """Replies whose facts must agree with ours, and with each other."""
        style: dict[str, Any] = {
            "delay": 3,
            "leave": False,
            "miniters": 0,
            "mininterval": 1,
            "bar_format": "{desc}: {elapsed}",
        }
        with progress(f"ranks are {doing}", 1, **style) as bar:
            messages = crew.ask(self._slow(doing), command, fields, on_tick=lambda: bar.update(0))
        facts = [(member.label, reply.fields["facts"]) for member, reply in zip(crew.members, messages, strict=True)]
        preflight.compare(self._facts, _CALLER, facts, doing)
        preflight.compare(facts[0][1], facts[0][0], facts[1:], doing)
        self._facts = facts[0][1] | self._facts  # a restart must give the same bits
        return [message.fields for message in messages]

    def _connect(self, crew: Crew, meeting: Any) -> str:
        timeout, members = self._timeout, crew.members
        firewall = "Open all TCP ports between the hosts, or name their interface in GLOO_ or NCCL_SOCKET_IFNAME."
        joining = Phase("connecting to the other ranks", timeout, timeout, firewall)
        transport = crew.ask(joining, "connect", {"meeting": meeting})[0].fields["transport"]
        advice = preflight.link_advice(transport)
        phase = Phase(f"testing an all-gather over {transport}", timeout, timeout, advice)
        results = [reply.fields for reply in crew.ask(phase, "prove")]
        for member, result in zip(members, results, strict=True):
            if result["wrong"]:
                senders = " and ".join(members[rank].label for rank in result["wrong"])
                raise RankError(f"{member.title} got wrong bytes from {senders} while {phase.doing}. {advice}")
        hosts = dict.fromkeys(member.host for member in members)
        places = "; ".join(f"{name_ranks([m.rank for m in members if m.host == host])} on {host}" for host in hosts)
        small, large = (1000 * max(result[size] for result in results) for size in ("small", "large"))
        return f"{places}. An all-gather over {transport} takes {small:.2f} ms for 1 KiB, and {large:.1f} ms for 1 MiB."

    def scratch_bytes(self, limits: Limits) -> list[int]:
        replies = self._starting.ask(self._slow("planning memory"), "size", dataclasses.asdict(limits))
        return [reply.fields["bytes"] for reply in replies]

    def load(self, limits: Limits) -> None:
        self.limits, crew = limits, self._starting
        total = sum(site.weights for site in self.sites)
        with progress("loading weights", total, unit="B", unit_scale=True, delay=2, leave=False) as bar:

            def show() -> None:
                bar.update(max(0, min(total, sum(member.pulse.get("done", 0) for member in crew.members)) - bar.n))

            crew.ask(self._slow("loading its weights"), "load", dataclasses.asdict(limits), on_tick=show)
        self._crew, self._well_since = crew, time.monotonic()

    def run(self, step: Step) -> Picked:
        if os.getpid() != self._owner:  # its steps would overwrite pages that the parent's scheduler trusts
            raise GaveUp("The ranks belong to the process that made this LLM. In a forked child, make a new LLM.")
        crew = self._crew or self._restart()
        if not crew.sound:
            self._drop()
            raise StepLost
        try:
            words = crew.ask(self._stepping, "step", *steps.pack(step))[0].blobs[0]
        except RankLost as error:
            self._count(error)
            raise StepLost from None
        except Exception:
            if not crew.sound:  # a worker's own exception, rather than one from a signal handler during the wait
                self._drop()
            raise
        return Picked(np.frombuffer(words, np.int32), Picked.layout(step.picks))

    def _drop(self) -> None:
        self.cache_lost, self._crew = True, None
        self._launcher.stop()

    def _count(self, error: RankLost) -> None:
        if not self._finalizer.alive:
            raise GaveUp("The ranks were ended, since the program is exiting.")
        if self._crew and time.monotonic() - self._well_since > _FORGIVEN:
            self._failures.clear()
        self._failures.append(str(error))
        self._drop()
        if len(self._failures) > MOST_RESTARTS:
            self._give_up(f"The ranks failed {len(self._failures)} times, and were given up. The last time: {error}")
        notice(f"{error} Restarting the ranks ({len(self._failures)} of {MOST_RESTARTS}); open requests will go on.")

    def _restart(self) -> Crew:
        while self._crew is None:
            if self.fault:
                raise GaveUp(self.fault)
            self._launcher.stop()  # of a restart that Ctrl-C cut short
            try:
                self.start()
                self.load(self.limits)
            except Exception as error:
                if isinstance(error, RankLost) and not isinstance(error, RankLate):
                    self._count(error)
                elif not isinstance(error, AbreastError) and not isinstance(error.__cause__, RemoteTraceback):
                    raise  # from a signal handler of the user's. The next step tries again.
                else:
                    reason = error if isinstance(error, AbreastError) else f"{type(error).__name__}: {one_line(error)}."
                    self._give_up(" ".join([*self._failures[-1:], f"The ranks could not be restarted: {reason}"]))
        return self._crew

    def _give_up(self, reason: str) -> None:
        self.fault = f"{reason} Once that is mended, start the model again."
        self.close(self.fault)
        raise GaveUp(self.fault)

    def close(self, fault: str | None = None) -> None:
        self._crew = None
        if self._finalizer.detach() and os.getpid() == self._owner:
            self._launcher.close(fault)


def _close(launcher: Launcher, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's ranks alone
        launcher.close()


def _site(fields: dict[str, Any], host: str) -> Site:
    memories: dict[str, Any] = {name: fields[name] and Memory(**fields[name]) for name in ("memory", "device")}
    return dataclasses.replace(Site(**fields | memories), host=host)
