"""Several models on one port, and the routes of those that embed or rerank."""

import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from abreast import LLM
from abreast.core.errors import ConfigError
from abreast.core.sizes import MIB
from abreast.options.config import EngineConfig
from abreast.runner import ceilings
from abreast.server.served import served_models
from abreast.server.settings import ServerConfig

from support import encoders
from support.ranks import eventually
from support.server import CHAT, COMPLETE, HELLO, serving, serving_several

TEXTS = encoders.TEXTS[:5]
GREEDY = {"prompt": "x", "temperature": 0, "logprobs": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def together(three):
    before = set(threading.enumerate())
    with serving_several(three, {"num_threads": 3}) as server:
        server.threads = [it.name for it in set(threading.enumerate()) - before]
        yield server


def test_they_share_threads_and_a_page_of_metrics(together):
    assert sorted(it for it in together.threads if re.fullmatch(r"abreast-\d+", it)) == ["abreast-1", "abreast-2"]
    assert {it.id: it.task for it in together.openai().models.list()} == {
        "tiny": "generate",
        "embedder": "embed",
        "reranker": "rerank",
    }
    assert len(re.findall("^vllm:num_requests_running{", together.call("/metrics").text, re.M)) == 3


def test_embeddings_are_the_librarys_in_every_form(together, three):
    with LLM(three["embedder"], device="cpu") as llm:
        wanted, short = encoders.embedded(llm, TEXTS), encoders.embedded(llm, TEXTS, dimensions=8)
    create = together.openai().embeddings.create
    ids = [together.json("/tokenize", model="embedder", prompt=it)["tokens"] for it in TEXTS]
    for asked in ({"input": TEXTS}, {"input": TEXTS, "encoding_format": "float"}, {"input": ids}):
        reply = create(model="embedder", **asked)
        assert np.array_equal([it.embedding for it in reply.data], wanted)
        assert reply.usage.prompt_tokens == sum(map(len, ids))
    assert np.array_equal(create(model="embedder", input=TEXTS[1], dimensions=8).data[0].embedding, short[1])
    assert np.allclose(together.ollama().embed("embedder", TEXTS).embeddings, encoders.unit(wanted), atol=1e-6)
    assert np.array_equal(together.ollama().embeddings("embedder", TEXTS[1]).embedding, wanted[1])


def test_rerank_and_score_agree_with_the_library(together, three):
    with LLM(three["reranker"], device="cpu") as llm:
        wanted = encoders.scored(llm, [("a b", it) for it in TEXTS])
    results = together.json(
        "/v1/rerank", query="a b", documents=[TEXTS[0], *({"text": it} for it in TEXTS[1:])], top_n=3
    )
    best = np.argsort(-wanted)[:3].tolist()
    assert results["results"] == [
        {"index": i, "relevance_score": wanted[i], "document": {"text": TEXTS[i]}} for i in best
    ]
    assert [it["score"] for it in together.json("/score", text_1="a b", text_2=TEXTS)["data"]] == wanted.tolist()


def test_a_long_text_is_refused_unless_truncation_is_asked_for(together):
    long = "a " * 100
    assert together.error("/v1/embeddings", {"input": ["a", long]})["code"] == "context_length_exceeded"
    assert together.error("/v1/rerank", {"query": "a", "documents": [long]})["param"] == "documents"
    assert together.call("/api/embed", {"input": long, "truncate": False}).status == 400
    assert together.json("/v1/embeddings", input=long, truncate_prompt_tokens=-1)["usage"]["total_tokens"] == 70


def test_the_wrong_model_or_tokenizer_is_named(together, tiny):
    assert "Here that is 'tiny'" in together.error(CHAT, {"model": "embedder", "messages": HELLO})["message"]
    assert "check_embedding_ctx_length" in together.error("/v1/embeddings", {"input": [[9, 11]]})["message"]
    for name in (str(tiny.parent), "gpt2", "../x"):
        assert together.error(CHAT, {"model": name, "messages": HELLO}, 404)["code"] == "model_not_found"


def test_each_keeps_its_bits_while_the_others_run(together):
    def ask(index):
        if index % 2:
            return together.json("/v1/embeddings", input=TEXTS * 8)["data"]
        return together.json(COMPLETE, **GREEDY, max_tokens=40)["choices"]

    alone = [ask(0), ask(1)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, range(8))) == alone * 4


@pytest.fixture
def on_demand(tiny, tmp_path, monkeypatch):
    """Three copies of a model, of which two fit at once."""
    monkeypatch.setattr(ceilings, "_of_process", lambda limit, _, *rest, own=ceilings._of_process: own(limit, 0, *rest))
    monkeypatch.setattr("abreast.server.budget.Budget.is_near_ceiling", lambda *_: False)
    folders = {name: shutil.copytree(tiny, tmp_path / name) for name in "abc"}
    with serving_several(folders, {"max_memory": 100 * MIB}) as server:
        server.loaded = lambda: sorted(it.model for it in server.ollama().ps().models)
        yield server


def test_the_idlest_leaves_and_never_in_mid_request(on_demand, monkeypatch):
    server = on_demand
    assert server.loaded() == ["a", "b"]
    wanted = server.json(COMPLETE, model="b", **GREEDY)["choices"]
    assert server.json(COMPLETE, model="c", **GREEDY)["choices"] == wanted and server.loaded() == ["b", "c"]
    assert server.error(COMPLETE, {"model": "a", "prompt": []}) and server.loaded() == ["b", "c"]

    held, go_on = [], threading.Event()
    for service in server.models.services[1:]:
        step = service.engine.step
        monkeypatch.setattr(service.engine, "step", lambda step=step: (held.append(1), go_on.wait(60), step()))
    with ThreadPoolExecutor(8) as threads:
        replies = [threads.submit(server.json, COMPLETE, model=name, **GREEDY) for name in "bc"]
        eventually(lambda: len(held) == 2)
        replies += [threads.submit(server.json, COMPLETE, model=name, **GREEDY) for name in "aabc"]
        eventually(lambda: server.models._residency._leaving)
        assert server.loaded() == ["b", "c"] and server.call("/health").status == 200
        go_on.set()
        assert [it.result()["choices"] for it in replies] == [wanted] * 6
    assert len(server.loaded()) == 2


def test_a_model_that_can_no_longer_load_fails_alone(on_demand, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("abreast.runner.shared_plan.executor_for", lambda *_: 1 / 0)
        assert "c could not be loaded" in on_demand.error(COMPLETE, {"model": "c", **GREEDY}, 503)["message"]
    assert all(on_demand.json(COMPLETE, model=name, **GREEDY) for name in "abc")


def test_a_short_name_and_its_hub_id_are_one_model(tiny, monkeypatch):
    monkeypatch.setattr("abreast.server.service.full_name", lambda name: "huggingfacetb/smollm2-135m-instruct")
    with serving(tiny) as server:
        for name in ("smollm2", "SmolLM2:latest", "HuggingFaceTB/SmolLM2-135M-Instruct"):
            assert server.json(COMPLETE, model=name, prompt="x")["model"] == name
        assert server.error(COMPLETE, {"model": "smollm3", "prompt": "x"}, 404)


def test_flags_that_describe_a_model_are_the_first_ones():
    options = EngineConfig("a", quantization="int8", max_model_len=99)
    served = served_models(options, ServerConfig(), ["b", '{"model": "c", "quantization": "int4"}'])
    assert [(it.options.quantization, it.options.max_model_len) for it in served] == [
        ("int8", 99),
        (None, 99),
        ("int4", 99),
    ]


@pytest.mark.parametrize(
    ("options", "others", "words"),
    [
        ({"tensor_parallel_size": 2}, ["b"], "rules out tensor_parallel_size"),
        ({}, ["b", '{"model": "b"}'], "the same name"),
        ({}, ['{"model": "b", "port": 1}'], "cannot be set for one"),
        ({}, ['{"mode": "b"'], "no JSON object with a model"),
    ],
)
def test_what_several_models_cannot_do_is_refused(options, others, words):
    with pytest.raises(ConfigError, match=words):
        served_models(EngineConfig("a", **options), ServerConfig(), others)


def test_one_model_under_both_its_names_is_served_once():
    assert len(served_models(EngineConfig("smollm2"), ServerConfig(), ["HuggingFaceTB/SmolLM2-135M-Instruct"])) == 1
