"""What the examples name and the reader is meant to have: models on the Hub, GGUF files, adapters and data."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gguf
import openpyxl
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from support import gguf_files
from support.adapters import write_adapter
from support.checkpoints import edit_json, shards, write_checkpoint
from support.datasets import write_data, write_lines, write_newer_data
from support.encoders import write_cross_encoder, write_encoder
from support.hub import COMMIT

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_PUBLISHED_FILES = ["*.json", "model.safetensors"]


class StandIns:
    """A large model is always a tiny random one. With ``published``, the small models are the real ones."""

    def __init__(self, root, published):
        self.files, self.ollama = root / "files", root / "ollama"
        self.files.mkdir()
        self._tiny = write_checkpoint(root / "tiny", num_key_value_heads=3, max_position_embeddings=8192)
        edit_json(self._tiny / "generation_config.json", max_new_tokens=16)
        if published:
            downloads = (snapshot_download(it, allow_patterns=_PUBLISHED_FILES) for it in (CHAT, EMBEDDER, RERANKER))
            chat, embedder, reranker = map(Path, downloads)
        else:
            chat, embedder = self._tiny, write_encoder(root / "embedder", max_position_embeddings=512)
            reranker = write_cross_encoder(root / "reranker", max_position_embeddings=512)

        adapter = write_adapter(chat, root / "adapter").path
        edit_json(Path(adapter, "adapter_config.json"), base_model_name_or_path=CHAT)
        self._gguf = _write_gguf(chat, root / "model.gguf")
        (root / "repository").mkdir()
        for kind in ("Q4_K_M", "Q8_0"):
            (root / f"repository/model-{kind}.gguf").symlink_to(self._gguf)
        self._repositories = {
            r"(?i)gguf$|^owner/repo$": root / "repository",
            r"(?i)adapter|lora": Path(adapter),
            r"^cross-encoder/": reranker,
            r"^sentence-transformers/": embedder,
            r"/SmolLM2-": chat,
            r"": self._tiny,
        }
        self._paths = {r"[\w.-]+\.gguf": self._gguf, r"[\w-]+-adapter": Path(adapter), r"MODEL|BASE|DIR": chat}
        _write_ollama_store(self.ollama, self._gguf)
        _write_data(self.files)

    def repository(self, name):
        return next(folder for pattern, folder in self._repositories.items() if re.search(pattern, name))

    def provide(self, text, folder):
        """Links each file that an example names into its folder, unless the page has made it."""
        for name in set(re.findall(r"[\w.-]+", text)):
            known = (path for pattern, path in self._paths.items() if re.fullmatch(pattern, name))
            source = next(known, self.files / name)
            if name.strip(".") and source.exists() and not (folder / name).exists():
                (folder / name).symlink_to(source)


def _write_gguf(folder, path):
    """A Llama checkpoint with a byte-level tokenizer, in Q8_0."""
    config, words, settings = (
        json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json", "tokenizer_config.json")
    )
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]), {}
    head = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in (it for shard in shards(folder) for it in load_file(shard).items()):
        if "q_proj" in name or "k_proj" in name:  # llama.cpp's RoPE turns neighbours, and not halves
            tensor = tensor.reshape(-1, 2, head // 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        tensors[names.get_name(name, [".weight"])] = tensor.float().numpy()
    special = {it["id"]: it["content"] for it in words["added_tokens"]}
    tokens = {index: token for token, index in words["model"]["vocab"].items()} | special
    ids = range(config["vocab_size"])
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": 1024,
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": float(config.get("rope_theta", 1e4)),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": [tokens.get(it, f"[PAD{it}]") for it in ids],
        "tokenizer.ggml.token_type": [3 if it in special else 1 if it in tokens else 5 for it in ids],
        "tokenizer.ggml.merges": [it if isinstance(it, str) else " ".join(it) for it in words["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.chat_template": settings["chat_template"],
    }
    return gguf_files.write(path, metadata, gguf_files.quantize(tensors, gguf_files.Type.Q8_0)[0])


def _write_ollama_store(store, model):
    digest = "0" * 64
    (store / "blobs").mkdir(parents=True)
    (store / f"blobs/sha256-{digest}").symlink_to(model)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    write_lines(store / "manifests/registry.ollama.ai/library/llama3.2/3b", [{"layers": [layer]}])


def _write_data(folder):
    write_newer_data(write_data(folder / "data"))
    (folder / "sample.txt").write_text("The ferry left the harbour a quarter of an hour late. " * 40)
    book = openpyxl.Workbook()
    for row in (["question", "answer"], ["What is the capital of France?", "Paris"]):
        book.active.append(row)
    book.save(folder / "questions.xlsx")
    body = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 8}
    write_lines(
        folder / "in.jsonl", [{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}]
    )
    turns = [{"from": "human", "value": "Name a river, please."}, {"from": "gpt", "value": "The Nile is a river."}]
    write_lines(folder / "ShareGPT.json", [[{"conversations": turns}] * 100])


class _Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path, body, headers = self.path.partition("?")[0], None, {"X-Repo-Commit": COMMIT}
        if found := re.fullmatch(r"/api/models/(.+?)(/revision/.*)?", path):
            folder = self.server.repository(found[1])
            files = [it for it in folder.rglob("*") if it.is_file()]
            listed = [{"rfilename": str(it.relative_to(folder)), "size": it.stat().st_size} for it in files]
            body = json.dumps({"id": found[1], "sha": COMMIT, "siblings": listed}).encode()
        elif found := re.fullmatch(r"/(.+?)/resolve/\w+/(.+)", path):
            with contextlib.suppress(FileNotFoundError):
                body = (self.server.repository(found[1]) / found[2]).read_bytes()
        self.send_response(200 if body else 404)
        headers |= {"ETag": hashlib.sha1(path.encode()).hexdigest()} if body else {"X-Error-Code": "EntryNotFound"}
        for name, value in {**headers, "Content-Length": len(body or b"")}.items():
            self.send_header(name, value)
        self.end_headers()
        if body and self.command == "GET":
            with contextlib.suppress(ConnectionError):  # a client may want only the beginning
                self.wfile.write(body)

    do_HEAD = do_GET


@contextlib.contextmanager
def serving_any_model(stand_ins):
    """Yields the port of a Hub on loopback that has a repository of every name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.repository = stand_ins.repository
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
