"""What ``--help`` shows of each command. A page fits a terminal of 80 by 24, and its examples parse."""

from collections.abc import Mapping
from typing import NamedTuple


class Page(NamedTuple):
    usage: str
    common: Mapping[str, str]
    """The common arguments, or the commands, each with a few words."""
    examples: tuple[str, str]


_MODEL = {"MODEL": "a Hub id, folder, GGUF file or Ollama name"}
_SYSTEM = {"--system TEXT": "the system prompt"}
_REPLY = {"--temperature NUMBER": "0 is greedy, and higher is more varied", "--max-tokens N": "the longest reply"}
_CONTEXT = {"--max-model-len N": "the context, in tokens (default: what fits)"}
_QUANTIZE = {"-q, --quantization TYPE": "int8 or int4, for less memory and more speed"}
_RANKS = {"-tp N": "split the model over this many GPUs"}
_CONFIG = {"--config FILE": "read flags from a YAML file"}
_DOWNLOAD_DIR = {"--download-dir DIR": "in place of the Hugging Face cache"}
_FIGURES = {"--output-json FILE": "write the figures here too"}
_LENGTHS = {"--input-len N": "the length of a random prompt", "--output-len N": "the tokens in a reply"}
_ENTRIES = {"MODEL": "only the entries whose line holds this text"}
_THROUGHPUT = "abreast bench throughput --num-prompts 32 --input-len 128 --output-len 64"
_LOAD = "abreast bench serve --num-prompts 64 --max-concurrency 16"

PAGES = {
    "": Page(
        "COMMAND [options]",
        {
            "chat": "talk to a model, or to a running server",
            "generate": "reply to one prompt, or to a file of prompts",
            "run-batch": "answer a file in the format of OpenAI's Batch API",
            "serve": "serve OpenAI's, Anthropic's and Ollama's APIs, and a chat page",
            "pull": "download models",
            "list": "show the models on this machine, with their sizes",
            "rm": "delete downloaded models",
            "eval": "score models on benchmarks, or on your own questions",
            "bench": "measure throughput or latency",
            "doctor": "say whether a model will run here, and if not, why",
            "cache": "show or free packed weights and compiled kernels",
            "launch": "run a script once for each rank",
            "completion": "set up Tab completion for bash, zsh or fish",
        },
        ("abreast chat", "abreast serve Qwen/Qwen3-1.7B --port 8000"),
    ),
    "chat": Page(
        "[MODEL] [options]",
        {
            **_MODEL,
            "--url URL": "talk to a running server, and load no model",
            "--api-key KEY": "that server's key (or set ABREAST_API_KEY)",
            **(_SYSTEM | _REPLY | _CONTEXT | _QUANTIZE),
            "--lora-path ADAPTER": "a LoRA adapter's folder or Hub id",
            **(_RANKS | _CONFIG),
        },
        ('abreast chat Qwen/Qwen3-1.7B --system "Answer in Chinese."', "abreast chat --url http://127.0.0.1:8000"),
    ),
    "generate": Page(
        "[MODEL] (--prompt TEXT | --prompts FILE) [options]",
        {
            **_MODEL,
            "-p, --prompt TEXT": "one prompt; the reply is streamed",
            "-i, --prompts FILE": 'JSONL, with lines such as {"prompt": "Hi"}',
            "-o, --output FILE": "the results as JSONL; a stopped run resumes",
            "--raw": "continue the text, without the chat template",
            **(_SYSTEM | _REPLY | _QUANTIZE | _RANKS | _CONFIG),
        },
        ('abreast generate --prompt "Name a river."', "abreast generate gpt2 -i jobs.jsonl -o results.jsonl"),
    ),
    "run-batch": Page(
        "[MODEL] -i FILE -o FILE [options]",
        {
            **_MODEL,
            "-i, --input-file FILE": "JSONL requests: a file, a URL, or - for stdin",
            "-o, --output-file FILE": "the results; a stopped run resumes",
            "--served-model-name NAME": "the model's name in the requests",
            **(_CONTEXT | _QUANTIZE | _RANKS | _CONFIG),
        },
        (
            "abreast run-batch smollm2 -i requests.jsonl -o results.jsonl",
            "abreast run-batch qwen3 -i - -o - --served-model-name gpt-4o-mini",
        ),
    ),
    "serve": Page(
        "[MODEL ...] [options]",
        {
            **_MODEL,
            "--host HOST": "0.0.0.0 lets other machines in",
            "--port N": "the port (default: 8000)",
            "--api-key KEY": "a key that clients must send",
            "--served-model-name NAME": "the model's name in requests",
            **(_CONTEXT | _QUANTIZE),
            "--max-memory SIZE": "a limit on RAM, such as 8GiB",
            "--lora-modules NAME=PATH": "LoRA adapters to serve beside the model",
            **(_RANKS | _CONFIG),
        },
        ("abreast serve Qwen/Qwen3-1.7B", "abreast serve qwen3 --host 0.0.0.0 --api-key my-key --max-model-len 8192"),
    ),
    "pull": Page(
        "MODEL [MODEL ...] [options]",
        {
            "MODEL": "a Hub id; owner/repo:Q4_K_M is one GGUF file",
            "--revision REVISION": "a branch, tag or commit",
            "--hf-token TOKEN": "for a gated model (or set HF_TOKEN)",
            **_DOWNLOAD_DIR,
        },
        ("abreast pull smollm2 gpt2", "abreast pull Qwen/Qwen3-4B-GGUF:Q4_K_M"),
    ),
    "list": Page(
        "[options]",
        {"--json": "print JSON, with sizes in bytes", **_DOWNLOAD_DIR},
        ("abreast list", "abreast list --json --download-dir /data/models"),
    ),
    "rm": Page(
        "MODEL [MODEL ...] [options]",
        {"MODEL": "a name that `abreast list` shows, or a short name", **_DOWNLOAD_DIR},
        ("abreast rm gpt2", "abreast rm Qwen/Qwen3-4B-GGUF:Q4_K_M"),
    ),
    "eval": Page(
        "--models MODEL ... --datasets DATASET ... [options]",
        {
            "--models MODEL ...": "Hub ids, folders, or servers' URLs",
            "--datasets DATASET ...": "names such as gsm8k_gen, or your own files",
            "--variants VARIANT ...": "compare with int8, int4, a GGUF file or an adapter",
            "--limit N": "only this many items of each subject",
            "--num-fewshot N": "the shots before a question",
            "--judge MODEL": "the model that marks open answers",
            "-w, --work-dir DIR": "where results go (default: outputs/default)",
            "-r, --reuse": "resume the last run",
            "--dry-run": "print the first prompts, and load no model",
            **(_RANKS | _CONFIG),
        },
        (
            "abreast eval --models gpt2 --datasets wikitext2_ppl --limit 10",
            "abreast eval --models http://127.0.0.1:8000/v1 --datasets questions.csv",
        ),
    ),
    "bench": Page(
        "COMMAND [options]",
        {
            "throughput": "time one call with many prompts",
            "latency": "time one batch from start to end, many times",
            "serve": "put load on a running server",
        },
        (_THROUGHPUT, _LOAD),
    ),
    "bench throughput": Page(
        "[MODEL] [options]",
        {
            **_MODEL,
            "--num-prompts N": "how many prompts (default: 1000)",
            **_LENGTHS,
            "--dataset-path FILE": "a ShareGPT file, in place of random prompts",
            "--backend NAME": "hf times transformers, for comparison",
            **(_FIGURES | _QUANTIZE | _RANKS),
        },
        (_THROUGHPUT, "abreast bench throughput qwen3 --dataset-path ShareGPT.json -q int8"),
    ),
    "bench latency": Page(
        "[MODEL] [options]",
        {
            **_MODEL,
            "--batch-size N": "the prompts in the batch (default: 8)",
            **_LENGTHS,
            "--num-iters N": "the timed runs (default: 30)",
            "--num-iters-warmup N": "the runs before those (default: 10)",
            **(_FIGURES | _QUANTIZE | _RANKS),
        },
        ("abreast bench latency --batch-size 1 --num-iters 5", "abreast bench latency qwen3 --input-len 1024 -tp 2"),
    ),
    "bench serve": Page(
        "[options]",
        {
            "--base-url URL": "the server (default: http://127.0.0.1:8000)",
            "--model MODEL": "the model to ask (default: the server's first)",
            "--num-prompts N": "how many requests (default: 1000)",
            **_LENGTHS,
            "--max-concurrency N": "the most requests that are open at once",
            "--request-rate RATE": "requests a second (default: all at once)",
            "--dataset-path FILE": "a ShareGPT file, in place of random prompts",
            **_FIGURES,
        },
        (_LOAD, "abreast bench serve --base-url http://127.0.0.1:8080 --request-rate 4"),
    ),
    "doctor": Page(
        "[MODEL] [options]",
        {
            "MODEL": "without one, only the machine is checked",
            "--assume 4x24GiB": "plan for these GPUs instead of this machine",
            "--json": "print one JSON object",
            **(_CONTEXT | _QUANTIZE | _RANKS),
        },
        ("abreast doctor", "abreast doctor qwen3 --assume 2x24GiB --max-model-len 32768"),
    ),
    "cache": Page(
        "COMMAND [MODEL]",
        {"list": "show each entry", "clear": "delete entries; the next start rebuilds them"},
        ("abreast cache list", "abreast cache clear gpt2"),
    ),
    "cache list": Page("[MODEL]", _ENTRIES, ("abreast cache list", "abreast cache list gpt2")),
    "cache clear": Page("[MODEL]", _ENTRIES, ("abreast cache clear", "abreast cache clear gpt2")),
    "launch": Page(
        "[options] SCRIPT [its arguments]",
        {
            "--nproc-per-node N": "processes on this host (default: one for each GPU)",
            "--devices 0,1": "the GPUs to use",
            "--nnodes N": "how many hosts run this command",
            "--node-rank N": "which of them this is, from 0",
            "--master HOST:PORT": "node 0, and a free port on it",
            "--log-dir DIR": "for each rank's output (default: log)",
            "-m, --module": "run SCRIPT as `python -m` does",
        },
        (
            "abreast launch --nproc-per-node 2 script.py",
            "abreast launch --nnodes 2 --node-rank 0 --master 10.0.0.1:29500 script.py",
        ),
    ),
    "completion": Page(
        "SHELL",
        {"SHELL": "bash, zsh or fish"},
        (
            'eval "$(abreast completion bash)"',
            "abreast completion fish > ~/.config/fish/completions/abreast.fish",
        ),
    ),
}
