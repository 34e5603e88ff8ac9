"""The settings of an adapter that PEFT saved. Those that change the maths are either read here, or refused by name."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from abreast.core.errors import CheckpointError, brief, one_line
from abreast.options.kinds import MAPPING, SWITCH, TEXT, Kind, real, whole
from abreast.system.files import read_json

CONFIG = "adapter_config.json"
WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin"
MERGE = "Merge it into its base with PEFT's merge_and_unload, and load the merged folder."

_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole layers that replace the base's",
    "trainable_token_indices": "trained rows of the embedding",
    "target_parameters": "adapters of bare parameters, such as stacked experts",
    "lora_bias": "a bias on B",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "an adapter that certain tokens switch on",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow's routing",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "megatron_config": "Megatron's layers",
}
_HARMLESS = (
    "peft_type task_type peft_version auto_mapping inference_mode base_model_name_or_path revision r lora_alpha "
    "rank_pattern alpha_pattern use_rslora init_lora_weights lora_dropout fan_in_fan_out bias target_modules "
    "exclude_modules layers_to_transform layers_pattern megatron_core qalora_group_size loftq_config eva_config "
    "corda_config astra_config lora_ga_config runtime_config ensure_weight_tying merge_weights enable_lora"
)
"""They are read below, or matter only in training, or show in which tensors the adapter has."""
_PLAIN_STARTS = True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora"
"""Any other value of ``init_lora_weights`` changes the base's own weights."""
_NOT_GENERATING = "SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "SEQ_2_SEQ_LM"
_RANK, _ALPHA = whole(1), real(-1e30, 1e30)


def is_adapter(names: Collection[str]) -> bool:
    """Of the files of a folder or a repository. One that has a whole model too is that model."""
    whole_model = any(re.fullmatch(r"(pytorch_)?model\b.*\.(safetensors|bin|index\.json)", name) for name in names)
    return CONFIG in names and not whole_model


def last_saved(folder: Path) -> Path | None:
    """The adapter in a subfolder. Of a trainer's checkpoint-500 and checkpoint-1000, the later."""
    below = (path.parent for path in folder.glob(f"*/{CONFIG}"))
    return max(below, key=lambda it: ([*map(int, re.findall("[0-9]+", it.name))], it.name), default=None)


class PeftConfig:
    def __init__(self, folder: Path) -> None:
        self.path = folder / CONFIG
        if not self.path.exists() and not self.path.is_symlink():
            hint = f" Did you mean {below}?" if (below := last_saved(folder)) else ""
            raise CheckpointError(f"{folder} holds no {CONFIG}. Give a folder that PEFT's save_pretrained wrote.{hint}")
        self._values = read_json(self.path)
        self._refuse_other_methods()
        self.base: str | None = self._get("base_model_name_or_path", TEXT)
        self.base_revision: str | None = self._get("revision", TEXT)
        self._rank, self._alpha = self._get("r", _RANK, 8), self._get("lora_alpha", _ALPHA, 8)
        self._ranks, self._alphas = self._patterns("rank_pattern", _RANK), self._patterns("alpha_pattern", _ALPHA)
        self._stabilized = self._get("use_rslora", SWITCH, False)
        self.unknown = [key for key, value in self._values.items() if value and key not in _HARMLESS.split()]

    def _get(self, key: str, kind: Kind, default: Any = None) -> Any:
        value = self._values.get(key)
        return default if value in (None, "") else kind.check(f"In {self.path}, {key}", value, CheckpointError)

    def _refuse_other_methods(self) -> None:
        values = self._values
        if str(values.get("peft_type")).upper() != "LORA":
            method = brief(values.get("peft_type"))
            raise CheckpointError(f"{self.path} has peft_type {method}, and only LORA is supported. {MERGE}")
        if values.get("task_type") in _NOT_GENERATING:
            raise CheckpointError(f"{self.path} has task_type {values['task_type']}. Use an adapter for CAUSAL_LM.")
        if used := [f"{key} ({what})" for key, what in _REFUSED.items() if values.get(key)]:
            raise CheckpointError(f"{self.path} sets {' and '.join(used)}, which is not supported. {MERGE}")
        if (start := values.get("init_lora_weights")) not in _PLAIN_STARTS:
            raise CheckpointError(
                f"{self.path} has init_lora_weights={brief(start)}, which changes the base's own weights, and is not "
                f"supported. Save it as a plain LoRA, with path_initial_model_for_weight_conversion. Or: {MERGE}"
            )

    def _patterns(self, key: str, kind: Kind) -> list[tuple[re.Pattern[str], Any]]:
        """Each matches the end of a module's name, from a dot on."""
        found = []
        for pattern, value in self._get(key, MAPPING, {}).items():
            where = f"In {self.path}, the entry {brief(pattern)} of {key}"
            try:
                found.append((re.compile(rf"(.*\.)?({pattern})"), kind.check(where, value, CheckpointError)))
            except (re.error, RecursionError, OverflowError) as error:
                raise CheckpointError(f"{where} is not a regular expression ({one_line(error)}). Fix it.") from None
        return found

    def rank(self, module: str) -> int:
        return int(next((rank for pattern, rank in self._ranks if pattern.fullmatch(module)), self._rank))

    def scale(self, module: str) -> float:
        alpha = next((alpha for pattern, alpha in self._alphas if pattern.fullmatch(module)), self._alpha)
        return float(alpha / (math.sqrt(self.rank(module)) if self._stabilized else self.rank(module)))
