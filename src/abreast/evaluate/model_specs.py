"""From what ``--models`` names to a ModelSpec: an engine's options, and how the model is prompted."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import AbreastError, ConfigError, UnknownOptionError, brief, did_you_mean
from abreast.core.notices import notice
from abreast.evaluate import opencompass
from abreast.evaluate.endpoints import settings as endpoints
from abreast.evaluate.model_files import config_files, config_folders, read_models
from abreast.evaluate.prompt_formats import MetaTemplate, system_prompt
from abreast.options.config import EngineConfig
from abreast.options.foreign import ENGINE_OPTIONS
from abreast.options.kinds import MAPPING, SWITCH, TEXT, TEXTS, Kind, whole
from abreast.options.names import SHORT_NAMES
from abreast.runner.select import choose_device

_CONFIG_PREFIXES = ("hf_", "vllm_", "lmdeploy_", "ms_")
_ENGINE_KEYS = {it.name for it in dataclasses.fields(EngineConfig)} | ENGINE_OPTIONS.keys()
_KEYS = (
    *("type", "abbr", "path", "tokenizer_path", "model_kwargs", "engine_config", "generation_kwargs", "gen_config"),
    *("meta_template", "chat_template_kwargs", "max_out_len", "min_out_len", "max_seq_len", "stop_words", "end_str"),
    *("run_cfg", "peft_path", "hf_cache_dir"),
)
_SAMPLING_KEYS = (
    *("generation_kwargs", "gen_config", "max_out_len", "min_out_len", "stop_words", "end_str", "pred_postprocessor"),
)
_CHANGE_A_MODEL = (
    *("quantization", "dtype", "kv_cache_dtype", "lora_path", "lora_modules", "peft_path", "chat_template"),
    "max_seq_len",
)
_FILTERS = ("top_p", "top_k", "min_p")


@dataclass(frozen=True)
class ModelSpec:
    name: str
    config: EngineConfig
    chat: bool | None
    """Whether replies are asked for through the chat template. None: if the model has one."""
    meta: MetaTemplate | None
    template_options: Mapping[str, Any]
    max_seq_len: int | None
    max_tokens: int | None
    """From a flag, which wins over the dataset's."""
    default_max_tokens: int | None
    generation: Mapping[str, Any]
    """Keywords of SamplingParams, and ``do_sample``."""
    hint: str = ""
    """Appended to the error if the model cannot be found."""
    endpoint: endpoints.EndpointSettings | None = None
    """If there is one, only the seed of ``config`` counts."""
    base: str | None = None
    """The name of the model that this one is a variant of."""
    samples: int | None = None
    """From ``n`` or ``num_return_sequences``."""
    system: str = ""
    """From the meta template. A dataset's own system prompt wins over it."""

    def sampling(self, model_defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Greedy unless asked otherwise. ``do_sample`` brings in the model's own settings, as in transformers."""
        options = dict(self.generation)
        asked = options.pop("do_sample", None)
        if asked:
            own = {name: value for name, value in model_defaults.items() if name != "max_tokens" and value}
            return {"temperature": 1.0, **own, **options}
        if asked is False or "temperature" not in options:
            options["temperature"] = float(asked is None and any(name in options for name in _FILTERS))
        return options


@dataclass(frozen=True)
class Overrides:
    """What the command line says. It wins over a model's file."""

    keys: Mapping[str, Any]
    """In the spelling of a model's file."""
    engine: Mapping[str, Any]
    chat: bool | None = None
    endpoint: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """In the spelling of an API model's file."""


def find_model_specs(names: Sequence[str], config_dir: Path | None, overrides: Overrides) -> list[ModelSpec]:
    """A model that is named again runs again, as ``name (2)``."""
    folders, specs = config_folders(config_dir), []
    for place, name in enumerate(names):
        count = names[: place + 1].count(name)
        for spec in _specs_of(name, folders, overrides):
            specs.append(dataclasses.replace(spec, name=f"{spec.name} ({count})") if count > 1 else spec)
    return distinct([each for spec in specs for each in _with_adapters(spec, alone=len(specs) == 1)])


def _specs_of(name: str, folders: list[Path], overrides: Overrides) -> list[ModelSpec]:
    if endpoints.is_url(name):
        return [_remote_spec(endpoints.entry_of(name), overrides)]
    file, hint = _find_file(name, folders)
    if file is None:
        return [dataclasses.replace(_model_spec({"path": name, "abbr": name}, overrides), hint=hint)]
    entries = read_models(file, folders)
    try:
        return [(_remote_spec if endpoints.is_remote(it) else _model_spec)(it, overrides) for it in entries]
    except AbreastError as error:
        raise ConfigError(f"In {file.absolute()}, {error}") from None


def distinct(specs: list[ModelSpec]) -> list[ModelSpec]:
    for spec in specs:
        if [other.name for other in specs].count(spec.name) > 1:
            raise ConfigError(f"Two models are called {spec.name}. Give each an abbr of its own.")
    return specs


def _with_adapters(spec: ModelSpec, alone: bool) -> list[ModelSpec]:
    """The model, and then the model with each of its ``lora_modules``."""
    base = dataclasses.replace(spec.config, lora_modules=None, enable_lora=False)
    specs = [dataclasses.replace(spec, config=base)]
    for name, path, _ in spec.config.lora_modules or ():
        config = dataclasses.replace(base, lora_path=path)
        called = name if alone else f"{spec.name} + {name}"
        specs.append(dataclasses.replace(spec, name=called, config=config, base=spec.name))
    return specs


def _find_file(name: str, folders: list[Path]) -> tuple[Path | None, str]:
    """A folder wins over a file, a file over a config's name, and that over a Hub id."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path) or (path.suffix != ".py" and len(path.parts) != 1):
        return None, ""
    if path.suffix == ".py" and (os.path.exists(path) or len(path.parts) > 1):
        return path, ""
    stem, files = name.removesuffix(".py"), [file for folder in folders for file in config_files(folder)]
    if found := [file for file in files if file.stem == stem]:
        return found[0], ""
    absent = " (which is not installed)" if folders[-1] == Path("configs").absolute() else ""
    near = did_you_mean(stem, [file.stem for file in files])
    where = f"no config {stem}.py under {', '.join(map(str, folders))}, or in OpenCompass{absent}.{near}"
    if path.suffix == ".py" or stem.startswith(_CONFIG_PREFIXES):
        raise ConfigError(f"There is {where} Give --config-dir, the file's path, a Hub id or a model's folder.")
    return None, "" if name.lower() in SHORT_NAMES else f" There is also {where}"


def _remote_spec(entry: Mapping[str, Any], overrides: Overrides) -> ModelSpec:
    """Its sampling and lengths are read as a local model's are."""
    endpoint = endpoints.read_settings(entry, overrides.endpoint)
    name = entry.get("abbr") or endpoint.model or endpoint.url
    if unused := [key for key in _CHANGE_A_MODEL if overrides.engine.get(key) or overrides.keys.get(key)]:
        notice(f"{', '.join(unused)} has no effect on {name}: the server decides that.")
    shared = {key: entry[key] for key in _SAMPLING_KEYS if key in entry}
    if sampling := {key: entry[key] for key in endpoints.SAMPLING_KEYS if entry.get(key) is not None}:
        given = MAPPING.check("generation_kwargs", shared.get("generation_kwargs") or {}, ConfigError)
        shared["generation_kwargs"] = given | sampling
    keys = {key: value for key, value in overrides.keys.items() if key in _SAMPLING_KEYS}
    if entry.get("max_completion_tokens"):  # as in OpenCompass it wins over the dataset's, since it must hold reasoning
        keys.setdefault("max_out_len", entry["max_completion_tokens"])
    chat = overrides.chat
    if endpoints.continues_text(entry) and not chat:
        shared["meta_template"], chat = entry.get("meta_template"), False
    flags = Overrides(keys, {"seed": overrides.engine.get("seed")}, chat)
    spec = _model_spec({**shared, "path": "endpoint", "abbr": name}, flags)
    if spec.template_options:
        options = {**endpoint.extra_body.get("chat_template_kwargs", {}), **spec.template_options}
        endpoint = dataclasses.replace(endpoint, extra_body={**endpoint.extra_body, "chat_template_kwargs": options})
    return dataclasses.replace(spec, endpoint=endpoint, system=system_prompt(entry.get("meta_template")))


def _model_spec(entry: Mapping[str, Any], overrides: Overrides) -> ModelSpec:
    def get(name: str, kind: Kind, layer: Mapping[str, Any] | None = None) -> Any:
        value = ({**entry, **overrides.keys} if layer is None else layer).get(name)
        return None if value is None else kind.check(name, value, ConfigError)

    engine: dict[str, Any] = {}
    generation: dict[str, Any] = {}
    for layer in (entry, overrides.keys):
        for key, value in layer.items():
            if key == "pred_postprocessor" and "non_reasoning_content" in str(value).replace("-", "_"):
                continue  # reasoning is always left out before grading
            if key in opencompass.MODEL_KEYS:
                opencompass.MODEL_KEYS[key].judge(key, value, ConfigError)
            elif key in _ENGINE_KEYS:
                engine[key] = value
            elif key not in _KEYS and (maker := opencompass.type_of(entry)) in opencompass.MAKERS_LOADERS:
                raise ConfigError(
                    f"the type {maker} loads weights with its maker's own code. Give the model's Hugging Face "
                    "checkpoint to --models."
                )
            elif key not in _KEYS:
                raise UnknownOptionError.among(str(key), [*_KEYS, *_ENGINE_KEYS], "a key of a local model")
        engine |= {"tokenizer": layer["tokenizer_path"]} if layer.get("tokenizer_path") else {}
        engine |= {"download_dir": layer["hf_cache_dir"]} if layer.get("hf_cache_dir") else {}
        engine |= {"lora_path": layer["peft_path"]} if layer.get("peft_path") else {}
        engine |= {"chat_template": opencompass.VICUNA} if layer.get("fastchat_template") else {}
        for key in ("engine_config", "model_kwargs"):
            engine |= opencompass.engine_options(get(key, MAPPING, layer) or {})
        for key in ("gen_config", "generation_kwargs"):
            generation |= opencompass.sampling_options(get(key, MAPPING, layer) or {})
    if not entry.get("path"):
        raise ConfigError("a model has no path. Give its Hub id or its folder as path=...")
    engine = {**engine, **overrides.engine, "model": entry["path"]}
    if engine.get("tokenizer") == engine["model"]:
        del engine["tokenizer"]
    config = _with_gpus(EngineConfig.from_options(engine), get("run_cfg", MAPPING) or {}, engine)
    if config.skip_tokenizer_init:
        raise ConfigError("Datasets are text, and need a tokenizer. Leave out skip_tokenizer_init.")

    thinking = {"enable_thinking": generation.pop("enable_thinking")} if "enable_thinking" in generation else {}
    stops = [word for key in ("stop_words", "end_str") for word in get(key, TEXTS) or ()]
    generation["stop"] = (get("stop", TEXTS, generation) or []) + stops
    generation |= {"min_tokens": least} if (least := get("min_out_len", whole(0))) else {}
    get("do_sample", SWITCH, generation)
    most = get("max_tokens", whole(1), generation)
    samples = get("n", whole(1), generation)
    generation = {name: value for name, value in generation.items() if name not in ("max_tokens", "n")}
    SamplingParams(max_tokens=None, **{name: value for name, value in generation.items() if name != "do_sample"})
    kind, meta = opencompass.type_of(entry), get("meta_template", MAPPING)
    system = system_prompt(meta)
    flagged = opencompass.sampling_options(overrides.keys.get("generation_kwargs") or {}).get("max_tokens")
    return ModelSpec(
        name=get("abbr", TEXT) or str(entry["path"]),
        config=config,
        chat=overrides.chat if overrides.chat is not None or not kind else "chattemplate" in kind.lower(),
        meta=MetaTemplate.read({**meta, "begin": ""} if system else meta) if meta else None,
        template_options=thinking | (get("chat_template_kwargs", MAPPING) or {}),
        max_seq_len=get("max_seq_len", whole(2)),
        max_tokens=get("max_out_len", whole(1), overrides.keys) or flagged,
        default_max_tokens=get("max_out_len", whole(1)) or most,
        generation=generation,
        samples=samples,
        system=system,
    )


def _with_gpus(config: EngineConfig, run: Mapping[str, Any], options: Mapping[str, Any]) -> EngineConfig:
    """``num_gpus`` sets the number of ranks, but only on GPUs, and only if no option gives ranks or stages."""
    gpus = whole(0).check("num_gpus", run.get("num_gpus") or 0, ConfigError)
    if gpus < 2 or options.get("tensor_parallel_size") is not None or config.pipeline_parallel_size > 1:
        return config
    if choose_device(config) == "cpu" and config.distributed_executor_backend != "ray":
        notice(f"num_gpus={brief(gpus)} has no effect: the model runs on the CPU.")
        return config
    return dataclasses.replace(config, tensor_parallel_size=max(1, gpus // config.pipeline_parallel_size))
