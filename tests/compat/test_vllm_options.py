"""Each of vLLM's flags and keywords works, gets a notice or is refused by name. None is unknown."""

import argparse
import dataclasses
import sys
from pathlib import Path

import pytest

import abreast
from abreast import AbreastError, BeamSearchParams, LoRARequest, PoolingParams, SamplingParams
from abreast.cli import flags
from abreast.cli.main import build_parser, main
from abreast.options.config import EngineConfig
from abreast.options.foreign import ENGINE_OPTIONS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

LISTS = tomllib.loads((Path(__file__).parents[1] / "fixtures/vllm_options.toml").read_text())
NAMES = {title: names.split() for title, names in LISTS.items()}
COMMANDS = {
    "serve": ("engine", "frontend", "serve"),
    "run-batch": ("engine", "frontend", "run-batch"),
    "bench latency": ("engine", "bench latency"),
    "bench throughput": ("engine", "bench throughput"),
    "bench serve": ("bench serve",),
}
OTHER_SHAPES = {
    *("--allowed-origins", "--allowed-methods", "--allowed-headers", "--middleware"),  # JSON, or repeated, in vLLM too
    "--served-model-name",  # in a benchmark, several names would swallow the MODEL after them
}


@pytest.fixture(scope="module")
def parser():
    return build_parser()


def actions_of(parser, command):
    for word in command.split():
        parser = next(it for it in parser._actions if it.nargs == argparse.PARSER).choices[word]
    return parser._option_string_actions


def served(parser, line):
    return flags.engine_config(parser.parse_args(["serve", "m", *line.split()]))


def config(**options):
    return EngineConfig.from_options({"model": "m", **options})


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_known_and_takes_as_many_values(parser, command):
    actions, wrong = actions_of(parser, command), []
    for entry in (entry for part in COMMANDS[command] for entry in NAMES[f"{part} flags"]):
        flag = entry.rstrip("=+")
        nargs = {"": (0,), "=": (None, "?"), "+": ("+", "*")}[entry.removeprefix(flag)]
        if flag not in actions or (actions[flag].nargs not in nargs and flag not in OTHER_SHAPES):
            wrong.append(entry)
    assert wrong == []


def test_every_switch_of_the_server_has_its_opposites(parser):
    actions = actions_of(parser, "serve")
    switches = [
        it for part in COMMANDS["serve"] for it in NAMES[f"{part} flags"] if it[1] == "-" and it[-1] not in "=+"
    ]
    wanted = [f"--no-{it[2:]}" for it in switches]
    for one, other in (("--enable-", "--disable-"), ("--disable-", "--enable-")):
        wanted += [it.replace(one, other) for it in switches if it.startswith(one)]
    assert [flag for flag in wanted if flag not in actions] == []


def test_every_keyword_is_known():
    engine = [it.rstrip("=+")[2:].replace("-", "_") for it in NAMES["engine flags"] if it.startswith("--")]
    config(**dict.fromkeys(engine + NAMES["keywords without a flag"]) | {"model": "m"})
    needed = {
        "StructuredOutputsParams": {"regex": "a"},
        "BeamSearchParams": {"beam_width": 1, "max_tokens": 1},
        "LoRARequest": {"lora_name": "a", "lora_int_id": 1, "lora_path": "a"},
    }
    for name in ("SamplingParams", "PoolingParams", *needed):
        made = getattr(abreast, name)(**dict.fromkeys(NAMES[name]) | needed.get(name, {}))
        assert dataclasses.is_dataclass(made)


def test_no_foreign_option_is_silently_ignored(capsys):
    plain = config()
    for name, foreign in ENGINE_OPTIONS.items():
        try:
            changed = config(**{name: True if foreign.switch else 7}) != plain
        except AbreastError as error:
            assert name in str(error) or foreign.why.startswith("it becomes"), name
        else:
            said = capsys.readouterr().err
            assert not foreign.refused and (changed or f"{name} has no effect" in said), name


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("-O3", "optimization_level"),
        ("-O 3", "optimization_level"),
        ("-ep", "enable_expert_parallel"),
        ("--enable-sleep-mode", "enable_sleep_mode"),
        ("--no-enable-chunked-prefill", "enable_chunked_prefill"),
        ("--disable-chunked-prefill", "enable_chunked_prefill"),
        ("--cudagraph-capture-sizes 1 2 4", "cudagraph_capture_sizes"),
        ("-cc.mode=3", "compilation_config"),
        ("-dcp 2", "decode_context_parallel_size"),
    ],
)
def test_a_flag_that_cannot_change_results_gets_a_notice(parser, capsys, line, name):
    assert served(parser, line) == config()
    assert capsys.readouterr().err.startswith(f"abreast: {name} has no effect: ")


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("--max-model-len 32k", {"max_model_len": 32000}),
        ("--max-model-len 32K", {"max_model_len": 32768}),
        ("--max-model-len 32.3k", {"max_model_len": 32300}),
        ("--max-model-len 1M", {"max_model_len": 1 << 20}),
        ("--max-model-len auto", {}),
        ("--max-model-len -1", {}),
        ("--max-num-batched-tokens 2K", {"max_num_batched_tokens": 2048}),
        ("--kv-cache-memory-bytes 2g", {"kv_cache_memory_bytes": 2 << 30}),
        ("--kv-cache-memory-bytes 2G", {"kv_cache_memory_bytes": 2 << 30}),
        ("--disable-prefix-caching", {"enable_prefix_caching": False}),
        ("--disable-prefix-caching --no-disable-prefix-caching", {}),
        ("--no-enable-expert-parallel --disable-sleep-mode --logits-processors []", {}),
        ("--device-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        (
            "--speculative-config.max_model_len 1k -sc.model d",
            {"spec_model": "d", "speculative_config": {"max_model_len": 1000}},
        ),
        ("--spec-method ngram --spec-tokens 3", {"speculative_config": {"num_speculative_tokens": 3}}),
        ('-sc {"model":"d","max_model_len":"1k"}', {"speculative_config": {"model": "d", "max_model_len": 1000}}),
        ("-dp 2 -dpl 2 -dpb ray", {"data_parallel_size": 2, "distributed_executor_backend": "ray"}),
        (
            "-tp 2 -n 2 -r 1 --master-addr a",
            {"tensor_parallel_size": 2, "nnodes": 2, "node_rank": 1, "master_addr": "a"},
        ),
        ('--hf-overrides {"max_model_len":64,"a":1}', {"max_model_len": 64, "hf_overrides": {"a": 1}}),
    ],
)
def test_a_flag_with_a_counterpart_works(parser, capsys, line, options):
    assert served(parser, line) == config(**options)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("line", ["--cuda-graph-sizes 8", "--cuda-graph-sizes 8 16", "--offload-params experts"])
def test_the_model_may_follow_a_flag_with_several_values(parser, line):
    args = parser.parse_args(words := ["serve", *line.split(), "owner/name"])
    args.command_line = words
    assert flags.named_model(args) == "owner/name"


def test_keywords_take_the_same_abbreviations():
    made = config(max_model_len="8K", max_num_batched_tokens="1k")
    assert (made.max_model_len, made.max_num_batched_tokens) == (8192, 1000)
    assert config(max_model_len="auto").max_model_len is config(max_model_len=-1).max_model_len is None
    for wrong in ("32kb", "k", "-2k", "0.0001k", "9" * 5000 + "k"):
        with pytest.raises(ValueError, match=r"max_model_len must be .* 32k or 32K, or auto"):
            config(max_model_len=wrong)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("serve m --device-ids 0,1", "CUDA_VISIBLE_DEVICES"),
        ("serve m -dp 4 -dpl 2", "data_parallel_size_local=2 is not supported"),
        ("serve m -dp 2 -dpn 0", "data_parallel_rank=0 is not supported"),
        ("serve m --masked-token-ids 1 2", "logit_bias"),
        ("serve m --ssl-ciphers X", "--ssl-ciphers is not supported"),
        ("serve m -pp 1 --pipeline-layers 1,1", "pipeline_parallel_size is 1"),
        ("bench serve --no-reranker", "--no-reranker is not supported"),
    ],
)
def test_a_flag_that_would_change_results_is_refused(capsys, line, said):
    assert main(line.split()) == 1
    assert said in capsys.readouterr().err


def test_a_keyword_of_a_request_is_refused_or_noticed_once(llm, capsys):
    for call, said in (
        (lambda: SamplingParams(logprob_token_ids=[1]), "logprob_token_ids=.* is not supported: use logprobs"),
        (lambda: PoolingParams(use_activation=False), "use_activation=False is not supported"),
        (lambda: BeamSearchParams(2, 2, allowed_token_ids=[1]), "beams cannot be constrained"),
        (lambda: llm.generate("a", tokenization_kwargs={"max_length": 3}), "use truncate_prompt_tokens"),
    ):
        with pytest.raises(ValueError, match=said):
            call()
    with pytest.raises(TypeError, match="nonsense"):
        llm.generate("a", nonsense=1)
    assert {LoRARequest("a", 1, "b", is_3d_lora_weight=True) for _ in range(3)} == {LoRARequest("a", 1, "b")}
    assert capsys.readouterr().err.count("is_3d_lora_weight has no effect") == 1
