"""One budget covers all that requests hold, so --max-memory is never passed."""

import contextlib
import gc
import json
import random
import re
import socket
import sys
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from abreast.api.structured import MAX_CHARACTERS
from abreast.core.sizes import MIB
from abreast.server import budget, settings
from abreast.server.budget import Budget, RequestAccount
from abreast.server.encoding import PIECE_BYTES, encode, encode_lazily, pieces
from abreast.server.routes import build_app
from abreast.system.reservations import NoRoom
from abreast.text.json_size import character_bytes, structure_bytes
from abreast.text.tokenizer import Tokenizer

from support.checkpoints import random_ids
from support.ranks import eventually
from support.server import CHAT, COMPLETE, HELLO, assert_released, command, serving

BODY = settings.ServerConfig().max_body_size - 1000
CONTEXT, TOKENIZED = 1024, 130_000
CHOICES, TOP = settings.MAX_CHOICES, settings.MAX_LOGPROBS
SHORT = {"prompt": "x", "max_tokens": 4}


def letters(rng, count):
    return "".join(rng.choices("abc ,", k=count))


def schema(rng, size):
    names = [f"{rng.getrandbits(40):x}" for _ in range(size // 75)]
    return {"properties": {name: {"type": "string", "maxLength": 9} for name in names}, "required": names}


def tool(rng, size):
    return {"function": {"name": letters(rng, 9), "parameters": schema(rng, size)}}


def said(**fields):
    return {"messages": [HELLO[0] | fields], "max_tokens": 2}


# fmt: off
MIX = {
    COMPLETE: [
        lambda rng: {"prompt": random_ids(CONTEXT - 24), "echo": True, "logprobs": TOP, "n": 16, "max_tokens": 2},
        lambda rng: {"prompt": random_ids(CONTEXT - 24), "prompt_logprobs": TOP, "n": 4, "return_token_ids": True},
        lambda rng: {"prompt": [random_ids(CONTEXT - 2)] * settings.MAX_SEQUENCES, "max_tokens": 1},
        lambda rng: {"prompt": ["x"] * 4, "n": CHOICES, "logprobs": TOP, "max_tokens": 3},
        lambda rng: {"prompt": "x" * BODY, "truncate_prompt_tokens": rng.choice([None, 9])},
        lambda rng: {"prompt": "x" * (BODY // 4) + "😀"},
        lambda rng: SHORT | {"use_beam_search": True, "n": 16, "logprobs": TOP},
        lambda rng: SHORT | {"stop": [letters(rng, settings.MAX_STOP_LENGTH) for _ in range(settings.MAX_STOPS)]},
        lambda rng: SHORT | {"bad_words": [letters(rng, 256) for _ in range(settings.MAX_BAD_WORDS)]},
        lambda rng: SHORT | {"logit_bias": dict.fromkeys(map(str, range(100_000)), "bad")},
        lambda rng: SHORT | {"allowed_token_ids": [65] * 500_000},
        lambda rng: SHORT | {"guided_json": schema(rng, MAX_CHARACTERS), "n": rng.choice([1, CHOICES])},
        lambda rng: SHORT | {"guided_choice": [letters(rng, 64) for _ in range(MAX_CHARACTERS // 64)]},
        lambda rng: {"prompt": "x", "guided_regex": "[ab]*a[ab]{200}", "n": 8, "max_tokens": 100},
    ],
    CHAT: [
        lambda rng: said() | {"n": CHOICES, "logprobs": True, "top_logprobs": TOP, "max_tokens": 12},
        lambda rng: said() | {"metadata": {"a": "x" * BODY}},
        lambda rng: said() | {"metadata": [{}] * rng.choice([50_000, BODY // 4])},
        lambda rng: said() | {"metadata": dict.fromkeys(range(rng.choice([100_000, BODY // 16])), 0)},
        lambda rng: {"messages": [{"role": "user", "content": "x" * 2000}] * settings.MAX_MESSAGES},
        lambda rng: said(tool_calls=[{"function": {"name": "f", "arguments": json.dumps([{}] * (BODY // 4))}}]),
        lambda rng: said() | {
            "tools": [tool(rng, 1200) for _ in range(settings.MAX_TOOLS)],
            "tool_choice": "required",
            "truncate_prompt_tokens": 9,
        },
    ],
    "/": [lambda rng: {"prompt": "x", "history": [["x" * 2000] * 2] * (settings.MAX_MESSAGES // 2 - 1)}],
    "/tokenize": [lambda rng: {"prompt": "a," * (TOKENIZED // 2), "return_token_strs": rng.random() < 0.5}] * 3,
    "/detokenize": [lambda rng: {"tokens": random_ids(TOKENIZED)}],
    "/v1/load_lora_adapter": [
        lambda rng: {"lora_name": "x" * BODY, "lora_path": "."},
        lambda rng: {"lora_name": "x", "lora_path": "/" + "x" * BODY},
    ],
    "/v1/responses": [
        lambda rng: {"input": [{"role": "user", "content": [{"type": "input_text", "text": ""}] * 100_000}]},
        lambda rng: {"input": "x", "max_output_tokens": 2, "metadata": {"a": "x" * (BODY // rng.choice([16, 2]))}},
        lambda rng: {"input": [{"role": "user", "content": "x" * 2000}] * settings.MAX_MESSAGES},
    ],
    **{
        path: [
            lambda rng: said(content=[{"type": "text"}] * rng.choice([20_000, BODY // 20])),
            lambda rng: said(content="x" * BODY),
        ]
        for path in ("/v1/messages", "/v1/messages/count_tokens")
    },
    "/api/chat": [lambda rng: {"messages": [{"role": "user", "content": "x" * 2000}] * settings.MAX_MESSAGES}],
    "/api/generate": [lambda rng: {"prompt": "x" * BODY}],
    "/api/show": [lambda rng: {"model": "x" * BODY}],
    "/api/embed": [lambda rng: {"input": ["x " * 1000] * settings.MAX_INPUTS}],
    "/api/embeddings": [lambda rng: {"prompt": "x" * BODY}],
    "/v1/embeddings": [
        lambda rng: {"input": [letters(rng, 40) for _ in range(settings.MAX_INPUTS)]},
        lambda rng: {"input": "x " * (BODY // 2), "truncate_prompt_tokens": -1},
        lambda rng: {"input": [[0, *[5] * 1000, 2]] * settings.MAX_INPUTS, "truncate_prompt_tokens": 9},
    ],
    **{
        path: [lambda rng: {"query": "x " * 9999, "documents": ["y " * 999] * 512, "truncate_prompt_tokens": -1}]
        for path in ("/v1/rerank", "/v2/rerank", "/rerank")
    },
    **{path: [lambda rng: {"text_1": "x", "text_2": ["y"] * settings.MAX_INPUTS}] for path in ("/score", "/v1/score")},
    "/v1/unload_lora_adapter": [lambda rng: {"lora_name": "x" * BODY}],
}
"""For each route that takes a body, requests just under its limits."""
# fmt: on


def test_every_route_with_a_body_is_in_the_mix():
    routes = build_app(mock.MagicMock(**{"first.budget.capacity": 0})).routes
    assert {route.path for route in routes if "POST" in route.methods} == MIX.keys()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_requests_just_under_every_limit_stay_under_the_ceiling(three, tmp_path):
    rng, ceiling = random.Random(0), 360 + 2 * 32  # each further model plans 32 MiB for the process
    kinds = [(path, make) for path, makers in MIX.items() for make in makers]
    rng.shuffle(kinds)
    requests = [(path, json.dumps(make(rng) | {"stream": rng.random() < 0.3}).encode()) for path, make in kinds]
    assert max(len(body) for _, body in requests) <= BODY + 1000

    def send(index):
        """Every seventh client hangs up without reading."""
        with contextlib.closing(server.send(*requests[index])) as connection:
            if index % 7:
                response = connection.getresponse()
                while response.read(MIB):
                    pass
                return response.status
        return None

    adapters = "--enable-lora", "--allow-runtime-lora-updating"
    with command(tmp_path / "log", *three.values(), "--max-memory", f"{ceiling}MiB", *adapters) as server:
        cache = int(re.search(r"holds (\d+) tokens", (tmp_path / "log").read_text())[1])
        for start in range(0, cache // 256, 128):
            server.json(COMPLETE, prompt=[random_ids(256, start + each) for each in range(128)], max_tokens=1)
        with ThreadPoolExecutor(32) as threads:
            statuses = Counter(threads.map(send, range(len(requests))))
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1024
        print(f"peak {peak:.0f} MiB, {statuses}")
        assert peak <= ceiling
        assert statuses.keys() <= {200, 400, 404, 413, 429, None} and statuses[200] > len(requests) / 4
        assert server.json(CHAT, messages=HELLO, max_tokens=2)
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.fixture(scope="module")
def tight(tiny):
    with serving(tiny, budget=8 * MIB) as server:
        yield server


def assert_nothing_held(server):
    assert_released(server)
    eventually(lambda: not any(account.held for account in list(server.budget._accounts)))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETE, {"metadata": "x" * 2 * MIB}),
        (COMPLETE, {"metadata": "x" * 600_000 + "😀"}),
        (COMPLETE, {"metadata": [{}] * 20_000}),
        (COMPLETE, {"n": 128, "logprobs": 20, "max_tokens": 1000}),
        (COMPLETE, {"n": 16, "use_beam_search": True, "max_tokens": 1000}),
        (COMPLETE, {"n": 128, "guided_choice": ["a"]}),
        (CHAT, said(tool_calls=[{"function": {"name": "f", "arguments": json.dumps([{}] * 20_000)}}])),
        ("/tokenize", {"prompt": "a," * 15_000}),
        ("/detokenize", {"tokens": [65] * 50_000}),
    ],
)
def test_what_could_never_fit_gets_413(tight, path, fields):
    assert "the memory plan leaves 7.0 MiB" in tight.error(path, SHORT | fields, 413)["message"]
    assert_nothing_held(tight)


def test_a_request_waits_for_room_while_small_ones_pass_and_gets_429_in_the_end(tight, monkeypatch):
    large = SHORT | {"metadata": "x" * 500_000}
    with RequestAccount(tight.budget, lambda: None) as other:
        other.reserve(6 * MIB)
        waiting = tight.send(COMPLETE, large)
        eventually(lambda: any(account.wanted for account in list(tight.budget._accounts)))
        assert tight.json(COMPLETE, **SHORT) and tight.call("/health").status == 200
        other.release(6 * MIB)
        assert waiting.getresponse().status == 200
        other.reserve(6 * MIB)
        monkeypatch.setattr(budget, "WAIT_SECONDS", 0)
        assert tight.error(COMPLETE, large, 429)["code"] == "queue_full"
    assert_nothing_held(tight)


def test_a_stalled_upload_gives_up_its_room(tight, monkeypatch):
    monkeypatch.setattr(budget, "STALL_SECONDS", 0)
    with socket.create_connection(("127.0.0.1", tight.port), timeout=30) as stalled:
        stalled.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 1500000\r\n\r\n{")
        eventually(lambda: tight.budget.used > 5 * MIB)
        assert tight.json("/tokenize", prompt="x" * 8000)
        with contextlib.suppress(ConnectionResetError):
            assert stalled.recv(1) == b""


def test_a_thread_that_outlives_its_client_still_counts(tight, monkeypatch):
    began, release = threading.Event(), threading.Event()
    monkeypatch.setattr(Tokenizer, "tail", lambda self, text, tokens: (began.set(), release.wait(30), text)[2])
    with contextlib.closing(tight.send("/tokenize", {"prompt": "x" * 300_000})):
        assert began.wait(30)
    eventually(lambda: any(account.abandoned and account.held > MIB for account in list(tight.budget._accounts)))
    release.set()
    assert_nothing_held(tight)


def test_of_two_requests_that_wait_for_each_other_the_younger_gives_way():
    shared = Budget(8 * MIB, None)
    with ThreadPoolExecutor(1) as thread, RequestAccount(shared, lambda: None) as older:
        with RequestAccount(shared, lambda: None) as younger:
            older.reserve(3 * MIB)
            younger.reserve(3 * MIB)
            more = thread.submit(older.reserve, 3 * MIB)
            with pytest.raises(NoRoom, match="Try again"):
                younger.reserve(3 * MIB)
        more.result(10)
    assert shared.used == 0


def test_cached_grammars_give_up_their_room(tight):
    for index in range(3):
        tight.json(COMPLETE, **SHORT, guided_choice=[str(index)])
    assert_nothing_held(tight)
    assert tight.budget.used > MIB
    assert tight.json(COMPLETE, **SHORT, metadata="x" * 1_500_000)


def test_a_grammar_that_grows_to_the_ceiling_ends_only_its_own_request(tight, monkeypatch):
    monkeypatch.setattr(tight.budget, "is_near_ceiling", lambda more=0: not more)
    plain = tight.send(COMPLETE, {"prompt": "x", "max_tokens": 300, "ignore_eos": True})
    assert "--max-memory" in tight.error(COMPLETE, {"prompt": "x", "guided_choice": ["a" * 50]})["message"]
    assert plain.getresponse().status == 200


def test_a_large_reply_is_written_in_pieces(tight):
    body = {"prompt": random_ids(300), "echo": True, "logprobs": 20, "max_tokens": 1, "temperature": 0}
    response = tight.call(COMPLETE, body | {"n": 2})
    assert response.getheader("transfer-encoding") == "chunked"
    (event,) = tight.events(COMPLETE, **body)
    assert json.loads(response.text)["choices"][1]["logprobs"] == event["choices"][0]["logprobs"]
    assert tight.call(COMPLETE, SHORT).getheader("content-length")


def test_lazy_encoding_gives_the_same_bytes_and_reads_no_further_than_a_piece():
    def reply(rows):
        return {"a": [{"b": ({"c": row, "d": iter(())} for row in rows), "é": "\ud800"}, None], "e": 0.5}

    assert b"".join(pieces(encode_lazily(reply(range(9))))) == encode(reply(range(9)))
    rows = iter(range(PIECE_BYTES))
    next(pieces(encode_lazily(reply(rows))))
    assert next(rows) < PIECE_BYTES / 10


@pytest.mark.parametrize(
    "value",
    [
        [{}] * 5000,
        [[]] * 5000,
        list(range(5000)),
        dict.fromkeys(range(5000), "ab"),
        ["\\", *[[1.5]] * 5000],
        "😀" * 5000,
    ],
    ids=range(6),
)
def test_the_size_of_parsed_json_is_not_underestimated(value):
    text = json.dumps(value).encode()
    gc.collect()
    tracemalloc.start()
    try:
        json.loads(text)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= 2 * len(text) * character_bytes(text) + structure_bytes(text)


def test_punctuation_in_a_string_is_not_taken_for_structure():
    assert structure_bytes(json.dumps(['{"a": [1, 2]}\\' * 20_000]).encode()) < 1000
