"""An engine's LoRA adapters: opened when a request first names one, kept on the host, and put into slots for a step."""

import contextlib
import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from abreast.backends.base import Executor
from abreast.checkpoint import peft_weights
from abreast.checkpoint.peft_config import PeftConfig
from abreast.core.errors import CheckpointError, RequestError
from abreast.options.config import EngineConfig
from abreast.runner.adapters import Adapter, Adapters, check_adapter, find_adapter
from abreast.weights.adapter import Factors

_MOST_PATHS = 4096


class AdapterStore:
    """Any thread may open an adapter. Only the one that steps fills slots."""

    def __init__(self, config: EngineConfig, adapters: Adapters, model_name: str) -> None:
        self._config, self._adapters, self._model_name = config, adapters, model_name
        self._by_path = {module.path: adapters.named[module.name] for module in config.lora_modules or ()}
        self._cache: OrderedDict[Adapter, dict[str, Factors]] = OrderedDict()
        self._reading = threading.RLock()
        """The memory plan allows for one adapter that is being read."""
        self._assigned: dict[int, Adapter] = {}
        """By slot. These stay in the cache, so that restarted ranks need no file."""
        self._filled: set[int] = set()
        self._all_assigned = [self._assigned]
        """Of every store that shares the cache."""
        for adapter in [*filter(None, (adapters.default, *adapters.named.values()))][: adapters.cached]:
            self._factors(adapter)

    def with_own_slots(self) -> "AdapterStore":
        """For a replica. It shares the cache."""
        other = copy.copy(self)
        other._assigned, other._filled = {}, set()
        self._all_assigned.append(other._assigned)
        return other

    def open(self, path: str) -> Adapter:
        """One whose files are gone is what it last was, for as long as the cache has it."""
        if not self._config.enable_lora:
            raise RequestError("There is no room for adapters. Start with enable_lora=True (--enable-lora).")
        if known := self._by_path.get(path):
            try:
                if peft_weights.stamp(known.folder) == known.stamp:
                    return known
            except CheckpointError:
                if known in self._cache:
                    return known
        try:
            return self._open_anew(path)
        except CheckpointError as error:
            raise RequestError(str(error)) from None

    def _open_anew(self, path: str) -> Adapter:
        room, base, folder = self._adapters.room, self._adapters.base, find_adapter(path, self._config)
        assert room and base
        with self._reading:
            settings, stamp = PeftConfig(folder), peft_weights.stamp(folder)
            factors = dict(check_adapter(settings, base, room.rank, self._model_name).read())
            adapter = self._by_path[path] = Adapter(peft_weights.digest(factors.items()), folder, stamp)
            if len(self._by_path) > _MOST_PATHS:
                del self._by_path[next(iter(self._by_path))]
            self._keep(adapter, factors)
        return adapter

    def _keep(self, adapter: Adapter, factors: dict[str, Factors]) -> None:
        self._cache[adapter] = factors
        self._cache.move_to_end(adapter)
        if len(self._cache) > self._adapters.cached:
            in_slots = {it for assigned in self._all_assigned for it in assigned.values()}
            del self._cache[min(self._cache, key=in_slots.__contains__)]

    def _factors(self, adapter: Adapter) -> dict[str, Factors]:
        room, base = self._adapters.room, self._adapters.base
        assert room and base
        with self._reading:
            if (factors := self._cache.get(adapter)) is None:
                factors = {}
                with contextlib.suppress(CheckpointError):
                    weights = peft_weights.match(PeftConfig(adapter.folder), base)
                    factors = dict(weights.read()) if weights.rank <= room.rank else {}
                if peft_weights.digest(factors.items()) != adapter.digest:
                    raise CheckpointError(
                        f"The adapter in {adapter.folder} has changed or gone since it was opened, and was not in "
                        "memory. Load it again, or raise max_cpu_loras to keep more adapters there."
                    )
            self._keep(adapter, factors)
            return factors

    def fill(
        self, executor: Executor, slots: Mapping[Any, int], wanted: set[Any], drain: Callable[[], None]
    ) -> dict[Any, str]:
        """Sees to it that the ``wanted`` adapters are in their slots. Returns those that cannot be, and why.

        ``drain`` waits until the executor is between steps.
        """
        assert self._adapters.room
        faults = {}
        for adapter in filter(None, wanted):
            if self._assigned.get(slot := slots[adapter]) != adapter or slot not in self._filled:
                self._filled.discard(slot)
                try:
                    with self._reading:
                        self._assigned[slot] = adapter
                        factors = self._factors(adapter)
                except CheckpointError as error:
                    faults[adapter] = str(error)
                    continue
                drain()
                executor.load_adapter(slot, {name: factors.get(name) for name in self._adapters.room.layers})
                self._filled.add(slot)
        return faults

    def slots_lost(self) -> None:
        self._filled.clear()
