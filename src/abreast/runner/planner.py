"""Makes the memory plan: chooses the limits that fit, or says why none do."""

import bisect
import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from abreast.backends.base import Limits
from abreast.core.errors import MemoryPlanError
from abreast.core.notices import notice
from abreast.core.sizes import GIB, MIB, ceil_div, format_size
from abreast.core.step import PAGE
from abreast.options.config import EngineConfig
from abreast.options.speculation import speculation
from abreast.runner.ceilings import Ceiling, Site, ceilings
from abreast.runner.draft_plan import plan_draft
from abreast.runner.plan import PAGE_BOOKKEEPING, MemoryPlan, Needs
from abreast.scheduler.disk_prefixes import BUFFERS
from abreast.scheduler.recurrent import LEAST_STATES, most_sequences
from abreast.scheduler.state import least_pages
from abreast.system import host

_STEPS = ((512, 48), (128, 12), (32, 6))
"""Tokens in a step and rows of logits at a time: the fastest first, then what saves memory."""
_GPU_STEP = (2048, 128)
_LEAST_CONTEXT = 256
"""A context is not shrunk below this unasked."""
_STREAMED_CONTEXT = 4096
_RESULT_BYTES = 8 * MIB
_RESULT_BYTES_PER_TOKEN = 2048
"""Of context: room for sixteen full prompts with five logprobs a token. A call that needs more takes what is spare."""
_MOST_RECORDS = 1 << 19
"""Pages of a group, or slots of state, that fill a GPU unasked. Their records take up to a sixteenth of the host."""
_MOST_PAGES = 1 << 26
"""Beyond one context. A token's slot, page * PAGE + offset, then fits a step's 32 bits."""
_AMPLE_CACHE = GIB
_POOLING_CACHE = 256 * MIB
"""A model that embeds or reranks generates nothing, so it needs one context, and little more for a step."""
_CACHE_PER_WEIGHT = 4
_LEAST_WINDOW_SHARE = 1 / 10
"""Most sequences are far shorter than the context, so a window is a larger part of them than of it."""
_STATES_BEFORE_CONTEXT = 24
"""A context that nobody chose is shortened to leave as many bytes to recurrent state, up to so many slots."""
_STATES_PER_SEQUENCE = 4


def modest_plan(config: EngineConfig, needs: Needs) -> MemoryPlan:
    """With all the weights, and one context of a usual length unless one is chosen. It need not fit."""
    context = min(needs.program.context, config.max_model_len or _STREAMED_CONTEXT)
    planner = _Planner(config, needs, _most_resident(config, needs.sites))
    return planner._plan(needs.program.context if needs.program.is_encoder else context, planner._steps[0])


def fitted_plan(config: EngineConfig, needs: Needs) -> MemoryPlan:
    """Under every ceiling."""
    if config.max_model_len is not None and config.max_model_len > needs.program.context:
        notice(f"max_model_len is {needs.program.context}, {needs.whose}'s own limit, and not {config.max_model_len}.")
    needs = replace(needs, scratch=functools.cache(needs.scratch))
    planner = _Planner(config, needs, _most_resident(config, needs.sites))
    try:
        plan = planner.fill(planner.fit()) if needs.sites[0].device else planner.grow_cache(planner.fit(), 3 / 4)
    except MemoryPlanError:
        if all(site.least == site.weights for site in needs.sites):
            raise
        plan = _Planner(config, needs, 0.0).stream(planner)
    _check_offloaded(config, needs.sites, plan)
    return plan


def plan_memory(config: EngineConfig, needs: Needs) -> MemoryPlan:
    """Of a model that has the process to itself. It prints the plan."""
    limits = ceilings(config, needs.sites)
    plan = fitted_plan(config, needs)
    tightest = min((ceiling for ceiling in limits if ceiling.ranks), key=plan.spare)
    notice(
        f"memory plan for {needs.summary}: {_parts(plan, tightest)} = "
        f"{format_size(plan.needs(tightest) + tightest.taken)} of {format_size(tightest.limit)}{tightest.whose}; "
        f"{_holds(config, needs, plan.limits)}, and the context is {plan.limits.context}."
    )
    unplanned = max(0, host.memory().free - plan.on_host)
    spare = min((plan.spare(ceiling) for ceiling in limits if ceiling.on_host), default=unplanned)
    return replace(plan, results=plan.results + spare)


def _holds(config: EngineConfig, needs: Needs, limits: Limits) -> str:
    groups = " and ".join(
        f"{(pages - 1) * PAGE} tokens" + (f" in layers with a window of {window}" if window else "")
        for pages, window in zip(limits.pages, needs.program.windows, strict=True)
    )
    parts = [f"the KV cache holds {groups}"] if any(any(site.pages) for site in needs.sites) else []
    if limits.states > 1:
        sequences = min(config.max_num_seqs, most_sequences(limits.states))
        parts.append(f"{limits.states - 1} slots of recurrent state let {sequences} sequences run at once")
    parts += [f"a step takes {limits.tokens} tokens"] if needs.program.is_encoder else []
    return ("in each replica " if config.data_parallel_size > 1 else "") + ", ".join(parts)


def _most_resident(config: EngineConfig, sites: Sequence[Site]) -> float:
    movable = min(site.weights - site.least for site in sites)
    if config.cpu_offload_gb and sites[0].device is None:
        notice(
            "cpu_offload_gb has no effect: the weights are in host memory already. max_memory can keep some on disk."
        )
    return max(0.0, 1 - config.cpu_offload_gb * GIB / movable) if movable and sites[0].device else 1.0


def _check_offloaded(config: EngineConfig, sites: Sequence[Site], plan: MemoryPlan) -> None:
    """What a GPU cannot hold must fit on its host."""
    moved = [
        site.weights - kept + site.least if site.device and kept < site.weights else 0
        for site, kept in zip(sites, plan.weights, strict=True)
    ]
    for site, own in zip(sites, moved, strict=True):
        together = sum(size for other, size in zip(sites, moved, strict=True) if other.machine == site.machine)
        room = (config.max_memory or math.inf) - site.resident - plan.on_host
        if own and (together > site.memory.free or own > room):
            needed, free, limit = (
                (own, room, "max_memory") if own > room else (together, site.memory.free, site.memory.name)
            )
            raise MemoryPlanError(
                f"The weights that stay off the GPU need {format_size(needed)} on {site.host or 'the host'}, but "
                f"{format_size(max(0, free))} is free under {limit}. Use quantization, more GPUs, or more memory."
            )


def _parts(plan: MemoryPlan, ceiling: Ceiling) -> str:
    parts = plan.on_device(ceiling.ranks)
    if ceiling.on_host and plan.cached_adapters:
        parts["adapters"] = parts.get("adapters", 0) + plan.cached_adapters
    if process := ceiling.taken + (plan.on_host - plan.cached_adapters if ceiling.on_host else 0):
        parts["process"] = process
    names = {"cache": "KV cache", "state": "recurrent state"}
    return " + ".join(f"{names.get(name, name)} {format_size(size)}" for name, size in parts.items() if size)


class _Planner:
    def __init__(self, config: EngineConfig, needs: Needs, resident: float) -> None:
        self._config, self._needs, self._resident = config, needs, resident
        self.ceilings = ceilings(config, needs.sites)
        for index, size in enumerate(needs.beside):
            self.ceilings[index] = replace(self.ceilings[index], taken=self.ceilings[index].taken + size)
        steps = _STEPS if needs.sites[0].device is None else (_GPU_STEP, *_STEPS)
        self._steps = [(config.max_num_batched_tokens or tokens, rows) for tokens, rows in steps]
        self._given, self._windows = config.kv_cache_memory_bytes, needs.program.windows
        self._wanted = min(needs.program.context, config.max_model_len or needs.program.context)
        self._slot, self._paged = max(site.state for site in needs.sites), any(any(it.pages) for it in needs.sites)
        self._most_states = _STATES_PER_SEQUENCE * max(config.max_num_seqs, 16)
        self._speculation = speculation(config.speculative_config)

    def _states(self, context: int, tokens: int) -> int:
        """The slots that a plan starts with. They have up to half of ``kv_cache_memory_bytes``, if that is given."""
        if not self._slot:
            return 1
        cache = max(self._bytes([least_pages(window, context, tokens) for window in self._windows]))
        least = 0 if self._config.max_model_len else min(cache // self._slot, _STATES_BEFORE_CONTEXT)
        share = min(self._given - cache, self._given // 2 if self._paged else self._given) if self._given else 0
        return max(LEAST_STATES, least, min(1 + share // self._slot, self._most_states))

    def _most_pages(self, context: int) -> int:
        """That a group can use beyond one context."""
        return min(ceil_div(context, PAGE) * (max(self._config.max_num_seqs, 16) - 1), _MOST_PAGES)

    def _pages(self, context: int, tokens: int, fits: Callable[[Sequence[int]], bool], most: int) -> list[int]:
        """By group, with the null page: the least for one whole context, and as many more as fit.

        A group without a window gets at most ``most`` more, and one with a window gets its share of those.
        """

        def grown(window: int | None, extra: int) -> int:
            least = least_pages(window, context, tokens)
            if window is None or window >= context:
                return 1 + least + extra
            share = max(window / context, _LEAST_WINDOW_SHARE)
            return 1 + min(least + int(share * extra), least * max(self._config.max_num_seqs, 16))

        extra = bisect.bisect(range(1, most + 1), False, key=lambda n: not fits([grown(it, n) for it in self._windows]))
        return [grown(window, extra) for window in self._windows]

    def _bytes(self, pages: Sequence[int], less: int = 0) -> list[int]:
        """By rank, of these pages in each group. Settings do not count the null page, and so have one ``less``."""
        return [sum((n - less) * size for n, size in zip(pages, site.pages, strict=True)) for site in self._needs.sites]

    def _setting(self, pages: Sequence[int], states: int) -> int:
        """The ``kv_cache_memory_bytes`` that these take."""
        sizes = zip(self._bytes(pages, less=1), self._needs.sites, strict=True)
        return max(cache + (states - 1) * site.state for cache, site in sizes)

    def _in_setting(self, pages: Sequence[int], states: int) -> bool:
        return self._given is None or self._setting(pages, states) <= self._given

    def _resized(self, plan: MemoryPlan, pages: Sequence[int], states: int) -> MemoryPlan:
        state = [states * site.state for site in self._needs.sites] if self._slot else []
        limits = replace(plan.limits, pages=tuple(pages), states=states)
        draft = plan_draft(self._needs.draft, self._speculation, limits) if self._needs.draft else None
        return replace(plan, limits=limits, cache=self._bytes(pages), state=state, draft=draft)

    def _plan(self, context: int, step: tuple[int, int], pages: Sequence[int] = (), states: int = 0) -> MemoryPlan:
        tokens = min(step[0], context * self._config.max_num_seqs)
        tokens = max(tokens, context) if self._needs.program.is_encoder else tokens  # it takes a sequence whole
        states = states or self._states(context, tokens)
        most = 0 if self._given is None else _MOST_PAGES if self._paged else self._most_pages(context)
        pages = tuple(pages or self._pages(context, tokens, lambda it: self._in_setting(it, states), most))
        sequences = min(tokens, self._config.max_num_seqs)
        limits = Limits(tokens, min(step[1], tokens), context, pages, sequences=sequences, states=states)
        results = _RESULT_BYTES + context * _RESULT_BYTES_PER_TOKEN
        weights = [site.least + int(self._resident * (site.weights - site.least)) for site in self._needs.sites]
        scratch, vocabulary = self._needs.scratch(limits), self._needs.program.vocabulary
        plan = MemoryPlan(replace(limits, resident=self._resident), weights, (), scratch, results, vocabulary)
        maps = [site.maps for site in self._needs.sites] if self._resident == 1 else []
        plan = replace(plan, replicas=self._config.data_parallel_size, maps=maps)
        if self._config.prefix_cache_disk_bytes:
            plan = replace(plan, disk_buffers=BUFFERS * max(self._slot, *self._needs.sites[0].pages))
        if cached := self._needs.cached_adapters:
            plan = replace(plan, adapters=[site.adapters for site in self._needs.sites], cached_adapters=cached)
        return self._resized(plan, pages, states)

    def _fits(self, plan: MemoryPlan, margin: int = 0) -> bool:
        within = all(plan.spare(ceiling) >= margin for ceiling in self.ceilings)
        return within and self._in_setting(plan.limits.pages, plan.limits.states)

    def _longest(self, step: tuple[int, int], margin: int = 0) -> int:
        """The longest context that fits: the wanted one, or whole pages."""
        contexts = range(PAGE, self._wanted + PAGE, PAGE)
        count = bisect.bisect(
            contexts, False, key=lambda n: not self._fits(self._plan(min(n, self._wanted), step), margin)
        )
        return min(count * PAGE, self._wanted)

    def fit(self) -> MemoryPlan:
        """The fastest step that keeps the wanted context; failing that, nearly the longest that any step allows."""
        longest = [self._longest(step) for step in self._steps]
        enough = self._wanted if longest[-1] == self._wanted else 0.9 * longest[-1]
        context, step = next(pair for pair in zip(longest, self._steps, strict=True) if pair[0] >= enough)
        if context < self._wanted:
            given_pages = (self._given or 0) // max(1, *self._bytes([1] * len(self._windows)))
            least = min(self._wanted, _LEAST_CONTEXT, given_pages * PAGE or self._wanted)
            if self._config.max_model_len is not None or longest[-1] < least:
                raise self._refusal(self._wanted if self._config.max_model_len else least)
            notice(
                f"{self._needs.whose}'s context of {self._wanted} tokens does not fit, so max_model_len is {context}.",
                f"For all of it, {self._remedy(self._plan(self._wanted, self._steps[-1]))}.",
            )
        return self._plan(context, step)

    def stream(self, whole: "_Planner") -> MemoryPlan:
        """For a planner that keeps no matrix: a modest context and KV cache, and then as many weights as fit."""
        least, wanted = min(self._wanted, _LEAST_CONTEXT), self._wanted
        if self._config.max_model_len is None:
            room = min(self._plan(least, self._steps[-1]).spare(ceiling) for ceiling in self.ceilings if ceiling.ranks)
            self._wanted = min(wanted, _STREAMED_CONTEXT, max(least, self._longest(self._steps[-1], room // 2)))
        plan = self.grow_cache(self.fit(), 1 / 8)
        limits, sites, shares = plan.limits, self._needs.sites, [whole._resident]
        for ceiling in self.ceilings:
            if extra := sum(sites[rank].weights - sites[rank].least for rank in ceiling.ranks):
                shares.append(15 / 16 * plan.spare(ceiling) / extra)
        self._resident = min(shares)
        shorter = f" max_model_len is {limits.context}, to leave room for them." if limits.context < wanted else ""
        remedy = whole._remedy(whole._plan(limits.context, self._steps[-1]))
        notice(
            f"not all the weights ({format_size(sum(site.weights for site in sites))}) fit, so some are fetched for "
            f"each step, which is slow.{shorter}",
            f"To hold them all, {remedy}, or quantize to fewer bits.",
        )
        return self._plan(limits.context, (limits.tokens, limits.head_rows), limits.pages, limits.states)

    def fill(self, plan: MemoryPlan) -> MemoryPlan:
        """A GPU, up to its ceilings. What running sequences cannot use is the prefix cache's, if that is on."""
        records = min(_MOST_RECORDS, host.memory().total // 16 // PAGE_BOOKKEEPING // plan.replicas)
        return self.grow_cache(plan, 1, math.inf, records if self._config.enable_prefix_caching else 0)

    def grow_cache(self, plan: MemoryPlan, share: float, ample: float = 0, records: int = 0) -> MemoryPlan:
        """Within a share of what is spare, and within ``ample`` bytes, by default a few times the weights.

        It grows to so many ``records`` of pages and of slots, or else to what ``max_num_seqs`` can use. Recurrent state
        grows first, into half of that room unless there is no KV cache, and last, into what the pages have left.
        """
        if self._given is not None or self._needs.program.is_encoder:
            return plan
        ample = _POOLING_CACHE if self._needs.program.pools else ample
        limits, ample = plan.limits, ample or max(_AMPLE_CACHE, _CACHE_PER_WEIGHT * sum(plan.weights))

        def room(ceiling: Ceiling) -> float:
            spare = plan.spare(ceiling)
            requests = min(self._needs.requests if ceiling.on_host else 0, spare / 2)
            return min(min(share, ceiling.fillable) * spare, spare - requests)

        def within(larger: MemoryPlan, part: float = 1) -> bool:
            return all(larger.needs(it) - plan.needs(it) <= part * room(it) for it in self.ceilings)

        def more_states(pages: Sequence[int], least: int, most: int, part: float) -> int:
            def too_many(states: int) -> bool:
                larger = self._resized(plan, pages, states)
                return sum(larger.state) > ample / 2 or not within(larger, part)

            return least + bisect.bisect(range(least + 1, most + 1 if self._slot else 0), False, key=too_many)

        def fits(pages: Sequence[int]) -> bool:
            return sum(self._bytes(pages, less=1)) <= ample and within(self._resized(plan, pages, states))

        states = more_states(limits.pages, limits.states, self._most_states, 1 / 2 if self._paged else 7 / 8)
        pages = self._pages(limits.context, limits.tokens, fits, records or self._most_pages(limits.context))
        states = more_states(pages, states, records, 1)
        return self._plan(limits.context, (limits.tokens, limits.head_rows), pages, states)

    def _remedy(self, plan: MemoryPlan) -> str:
        """What makes this plan fit."""
        settings = []
        if not self._in_setting(plan.limits.pages, plan.limits.states):
            settings.append(f"kv_cache_memory_bytes={self._setting(plan.limits.pages, plan.limits.states)}")
        for ceiling in self.ceilings:
            if plan.spare(ceiling) < 0:
                setting = ceiling.fix(plan.needs(ceiling))
                if setting is None:
                    return f"find {format_size(max(-plan.spare(each) for each in self.ceilings))} more memory"
                settings.append(setting)
        # Where several ranks need the same option raised, the highest value is kept.
        settings.sort(key=lambda setting: float(re.findall(r"[\d.]+", setting)[-1]))
        return f"set {' and '.join({setting.partition('=')[0]: setting for setting in settings}.values())}"

    def _refusal(self, context: int) -> MemoryPlanError:
        plan = self._plan(context, self._steps[-1])
        tightest = min(self.ceilings, key=plan.spare)
        if plan.spare(tightest) < 0:
            needed = f"{format_size(plan.needs(tightest) + tightest.taken)} ({_parts(plan, tightest)})"
            free, limit = tightest.limit, tightest.name + tightest.whose
        else:
            needed = f"{format_size(self._setting(plan.limits.pages, plan.limits.states))} of KV cache"
            needed += " and recurrent state" if self._slot else ""
            free, limit = self._given or 0, "kv_cache_memory_bytes"
        problem = (
            f"With a context of {context} tokens {self._needs.whose} needs {needed}, but {format_size(free)} is free"
        )
        fixes = [self._remedy(plan)]
        margin = 16 * MIB  # the next start measures the process anew
        if shorter := self._longest(self._steps[-1], margin):
            fixes.append(f"set max_model_len={shorter}")
        else:
            for name in ("kv_cache_memory_bytes", "max_num_batched_tokens"):
                if getattr(self._config, name) is not None:
                    changes: dict[str, Any] = {"max_model_len": context, name: None}
                    other = _Planner(replace(self._config, **changes), self._needs, self._resident)
                    if other._longest(other._steps[-1], margin) == context:
                        fixes.append(f"leave out {name}")
        if self._config.enable_lora and plan.spare(tightest) < 0:
            fixes.append("lower max_loras, max_cpu_loras or max_lora_rank")
        if len(fixes) == 1 and fixes[0].startswith("find"):
            fixes.append("use a smaller model")
        if plan.draft and plan.spare(tightest) < 0:
            fixes.append("leave out the model in speculative_config")
        return MemoryPlanError(f"{problem} under {limit}. To start it, {', or '.join(fixes)}.")
