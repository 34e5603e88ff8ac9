"""``--config`` and dotted flags give what the plain flags give."""

import argparse
import shlex

import pytest

from abreast.cli.main import build_parser
from abreast.cli.parser import CommandParser
from abreast.evaluate.provenance import command_of

from support.processes import in_process, refusal

PARSER = build_parser()
SERVE = """\
# As vLLM's users write it.
model: gpt2
port: 8001
tensor_parallel_size: 2
enable-prefix-caching: false
enforce-eager: yes
trust-remote-code: true
quantization: null
revision: 1.10
api-key: 0123
served-model-name:
  - 模型
  - b
allowed-origins: ["http://a", "http://b"]
pipeline-layers: [2, 3]
lora-modules:
  - {name: a, path: /x}
  - b=/y
hf-overrides:
  rope_scaling: {rope_type: yarn, factor: 4.0}
  rope_theta: 1e6
speculative-config.method: ngram
speculative-config.prompt_lookup_max: 4
"""
FLAGS = """
--model gpt2 --port 8001 -tp 2 --no-enable-prefix-caching --enforce-eager --trust-remote-code --revision 1.10
--api-key 0123 --served-model-name 模型 b --allowed-origins '["http://a", "http://b"]' --pipeline-layers 2,3
--lora-modules '{"name": "a", "path": "/x"}' b=/y --speculative-config '{"method": "ngram", "prompt_lookup_max": 4}'
--hf-overrides '{"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "rope_theta": 1000000.0}'
"""


def parsed(line):
    return {name: value for name, value in vars(PARSER.parse_args(shlex.split(line))).items() if name != "config"}


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return f"--config {tmp_path / 'c.yaml'}"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_a_file_is_its_flags(config, encoding):
    text = SERVE if encoding == "utf-8" else SERVE.replace("\n", "\r\n")
    assert parsed(f"serve {config(text, encoding)}") == parsed(f"serve {FLAGS}")


@pytest.mark.parametrize(
    ("text", "line", "same"),
    [
        ("port: 1\nhost: h", "serve --port 2 {}", "serve --port 2 --host h"),
        ("tensor-parallel-size: 4", "serve {} -tp 2", "serve -tp 2"),
        ("model: a", "serve {} b", "serve b"),
        ("model: a", "chat --model=b {}", "chat --model b"),
        ("api-key: [a, b]", "serve m {}", "serve m --api-key a --api-key b"),
        ("api-key: [a, b]", "serve m {} --api_key c", "serve m --api-key c"),
        ("enforce-eager: true", "serve {} --no-enforce-eager", "serve --no-enforce-eager"),
        ("no-enable-prefix-caching: true", "serve {}", "serve --no-enable-prefix-caching"),
        ("speculative-config: false", "serve {}", "serve --speculative-config false"),
        ("system: no\nstop: ['-x', END]", "chat {}", "chat --system no --stop=-x --stop END"),
        ("prompts: a\nraw: false", "generate {}", "generate --prompts a"),
        ("prompts: a", "generate {} -p hi", "generate -p hi"),
        ("input-file: a\noutput-file: b", "run-batch {}", "run-batch -i a -o b"),
        ("models: [a, b]\nreuse: true", "eval {}", "eval --models a b --reuse"),
        ("metric-percentiles: [50, 99]", "bench serve {}", "bench serve --metric-percentiles 50,99"),
        ("model: a\nport: 1", "bench serve {}", "bench serve --model a --port 1"),
    ],
)
def test_the_command_line_wins_in_every_command(config, text, line, same):
    assert parsed(line.format(config(text))) == parsed(same)


def test_a_required_flag_stays_required(config, capsys):
    parsed(f"run-batch {config('input-file: a')} -o b")
    with pytest.raises(SystemExit):
        parsed("run-batch -o b")
    assert "--input-file" in capsys.readouterr().err


LAUGHS = "hf-overrides:\n  a0: &a0 [1]\n" + "".join(f"  a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("host: h\nprot: 1", "line 2: 'prot' is not a flag of `abreast serve`. Did you mean 'port'?"),
        ("max-num-seqs: 1\nhost: h\nmax_num_seqs: 2", "line 3: max_num_seqs is already set on line 1"),
        ("hf-overrides: {}\nhf-overrides.a: 1", "line 2: hf-overrides.a is already set on line 1"),
        ("hf-overrides:\n  a: 1\n  a: 2", "line 3: 'a' is set twice"),
        ("host: h\nport: many", "line 2: port must be a whole number"),
        ("port: [1, 2]", "line 1: port takes one value"),
        ("enforce-eager: 2", "line 1: enforce-eager must be true or false"),
        ("host:\n  port: 1", "line 2: host takes no mapping"),
        ("config: other.yaml", "line 1: config works only on the command line"),
        ("hf-overrides:\n\ta: 1", "line 2: this is not valid YAML (it has a tab)"),
        ("port: 1\n---\nport: 2", "line 2: this is not valid YAML (a second document begins)"),
        ("chat-template: {{ x }}", "line 1: YAML reads these braces as a mapping"),
        ("api-key:hunter2", "line 1: each line must be a flag and its value"),
        ("port: 1\napi-key:hunter2\nhost: h", "line 2: this is not valid YAML"),
        ("api-key hunter2: 1", "line 1: this key is not the name of a flag"),
        ("port: 1\napi-key：hunter2", "line 2: it has a full-width colon"),
        ("api-key:\xa0hunter2\nport: 1", "line 1: it has a no-break"),
        ("api-key: hunter2\xa0", "line 1: it has a no-break"),
        ("api-key: “hunter2”", "line 1: the value has curly quotes"),
        ("```yaml\nport: 1\n```", "line 1: this is a Markdown fence"),
        ("# nothing yet", "holds no setting"),
        ("port: 1\napi-key: 'hunter2\nhost: h", "line 2: this is not valid YAML"),
        ("api-key: *hunter2", "line 1: this is not valid YAML"),
        ("api-key: #hunter2", "line 1: api-key has no value"),
        ("api-key: &hunter2", "line 1: api-key has no value"),
        ("api-key:\n  - #hunter2", "line 2: this entry has no value"),
        ("api-key: !hunter2", "line 1: YAML reads this value as a tag"),
        ("api-key: {hunter2}", "line 1: api-key takes no mapping"),
        ("port: 1\napi-key: hunter2\x00", "line 2: it holds a control character"),
        ("apikey: hunter2", "line 1: 'apikey' is not a flag"),
        ("hf-overrides: &a {b: *a}", "holds itself"),
        pytest.param(LAUGHS, "this setting has over 100000 values", id="aliases"),
        pytest.param("#" * (1 << 20) + "\n", "is over 1.0 MiB", id="large"),
    ],
)
def test_a_fault_is_named_by_file_and_line_without_the_key(config, capsys, text, said):
    message = refusal(in_process(capsys, "serve", *config(text).split()))
    assert "c.yaml" in message and said in message and "hunter2" not in message


def test_faults_of_the_flag_itself(config, capsys):
    for line, said in [
        ("serve --config /no/such.yaml", "cannot be read"),
        ("serve --config", "expected one argument"),
        ("serve --config=", "needs the path"),
        ("serve --config a --config=b", "given twice"),
        ("generate " + config("prompt: a\nprompts: b"), "sets both prompt and prompts"),
        ("serve --hf-overrides.a --port 1", "--hf-overrides.a needs a value"),
        ("serve --host.a 1", "not an argument"),
    ]:
        assert said in refusal(in_process(capsys, *line.split()))


def test_a_run_from_a_file(config, tiny, capsys):
    flags = config(f"model: {tiny}\nprompt: a\nmax-tokens: 3\ndevice: cpu\nlogit-bias: {{120: 100}}")
    assert in_process(capsys, "generate", *flags.split()).stdout == "xxx\n"


@pytest.mark.parametrize(
    ("flags", "value"),
    [
        ("--hf-overrides.a ngram --port 1 --hf_overrides.b_c=3", {"a": "ngram", "b_c": 3}),
        ("--hf-overrides.a.b 1.5 --hf-overrides.a.c False", {"a": {"b": 1.5, "c": False}}),
        ("--hf-overrides.a+ x,y --hf-overrides.a+=z", {"a": ["x", "y", "z"]}),
        ("""--hf-overrides '{"a": 1}' --hf-overrides.b -1""", {"a": 1, "b": -1}),
        ("--hf-overrides.a=b.c=d", {"a": "b.c=d"}),
    ],
)
def test_dotted_flags(flags, value):
    options = parsed(f"serve m {flags}")
    assert options["engine.hf_overrides"] == value and options["model"] == "m"


def test_a_value_that_looks_like_a_dotted_flag_stays_text():
    assert parsed("generate -p '--hf-overrides.a is what?'")["prompt"] == "--hf-overrides.a is what?"


@pytest.mark.parametrize(("flags", "value"), [("-O3", "3"), ("-O 3", "3"), ("-O=3", "3"), ("-O.mode=3", '{"mode": 3}')])
def test_a_short_flag_in_each_of_its_forms(flags, value):
    parser = CommandParser(prog="abreast serve")
    parser.add_argument("--optimization-level", "-O", help=argparse.SUPPRESS)
    assert parser.parse_args(flags.split()).optimization_level == value


def test_the_hub_token_may_stand_alone_as_in_vllm(tmp_path):
    for words, token in {"": True, "hf_a": "hf_a", "false": False}.items():
        assert parsed(f"serve gpt2 --hf-token {words} --port 1")["engine.hf_token"] == token
        (tmp_path / "a.yaml").write_text(f"hf-token: {words or 'true'}")
        assert parsed(f"serve --config {tmp_path}/a.yaml")["engine.hf_token"] == token
    recorded = command_of(["eval", "--hf-token", "--seed", "1", "--hf-token", "hf_a"], [])
    assert recorded == "abreast eval --hf-token --seed 1 --hf-token '***'"
