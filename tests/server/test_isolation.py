"""No client holds up another."""

import contextlib
import socket
import threading

from abreast.server import budget, connections
from abreast.text import grammar, guide

from support.ranks import eventually
from support.server import COMPLETE, assert_released, serving

LARGE = {"prompt": "x" * 1000, "echo": True, "logprobs": 20, "n": 32, "max_tokens": 1}
"""Its reply is more than the sockets can hold."""


def is_stalled(server):
    return any(account.stalled_seconds > 1 for account in list(server.budget._accounts))


def test_a_reader_that_stalls_leaves_the_queue_and_gives_up_its_memory_when_that_is_needed(tiny, monkeypatch):
    monkeypatch.setattr(budget, "STALL_SECONDS", 0.1)
    with (
        serving(tiny, budget=8 << 20, max_queued_sequences=32) as server,
        contextlib.closing(server.send(COMPLETE, LARGE | {"stream": True, "metadata": "x" * 800_000})),
    ):
        eventually(lambda: is_stalled(server))
        assert server.json(COMPLETE, prompt="x", n=32, max_tokens=1) and is_stalled(server)
        assert server.json(COMPLETE, prompt="x", max_tokens=1, metadata="x" * 1_000_000) and not is_stalled(server)
        assert_released(server)


def test_equal_schemas_are_compiled_once_and_their_requests_hold_up_no_other(server, monkeypatch):
    release, trials, try_grammar = threading.Event(), [], grammar.try_grammar
    monkeypatch.setattr(grammar, "try_grammar", lambda key: (trials.append(key), release.wait(60), try_grammar(key))[2])
    waiting = [server.send(COMPLETE, {"prompt": "x", "guided_json": {"const": "once"}}) for _ in range(40)]
    eventually(lambda: trials and sum(account.waits_for_lock for account in list(server.budget._accounts)) == 39)
    assert server.json(COMPLETE, prompt="x", guided_choice=["other"])["choices"][0]["text"] == "other"
    release.set()
    assert {connection.getresponse().status for connection in waiting} == {200} and len(trials) == 1


def test_steps_go_on_while_a_slow_grammar_follows_its_token(server, monkeypatch):
    following, release, consume = threading.Event(), threading.Event(), guide._Worker.consume
    monkeypatch.setattr(guide, "_INLINE_SECONDS", -1)
    monkeypatch.setattr(guide._Worker, "consume", lambda *it: (following.set(), release.wait(60), consume(*it)))
    slow, dropped = (server.send(COMPLETE, {"prompt": "x", "guided_choice": ["slow"], "n": 2}) for _ in range(2))
    assert following.wait(30)
    assert server.json(COMPLETE, prompt="x", max_tokens=20, ignore_eos=True)["usage"]["completion_tokens"] == 20
    dropped.close()
    release.set()
    assert slow.getresponse().read().count(b'"text":"slow"') == 2
    assert_released(server)


def test_idle_connections_give_way_to_new_ones(tiny, monkeypatch):
    monkeypatch.setattr(connections, "_LEAST_CONNECTIONS", 4)
    with serving(tiny, budget=1) as server, contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 30)) for _ in range(4)]
        assert server.call("/health").status == 200
        with contextlib.suppress(ConnectionResetError):
            assert idle[0].recv(1) == b""
