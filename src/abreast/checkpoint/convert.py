"""The child process that converts old files. Its last line of output says what went wrong, and what to do."""

import json
import pickle
import sys
import zipfile
from pathlib import Path
from typing import Any

from abreast.checkpoint.own_tokenizers import Format, format_of
from abreast.core.errors import one_line
from abreast.system.files import read_json

_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int32": "I32", "int64": "I64", "int8": "I8"}


def _weights(source: Path, target: Path) -> None:
    import torch

    try:
        state = torch.load(source, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(source))
    except pickle.UnpicklingError:
        sys.exit(f"{source.name} holds more than tensors, or is damaged, and code from a checkpoint is never run")
    except (RuntimeError, EOFError, OSError) as error:
        sys.exit(f"{source.name} is damaged ({one_line(error, 120)}). Download it again")
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        sys.exit(f"{source.name} is not a model's state_dict. Save the model with save_pretrained")
    header: dict[str, Any] = {}
    end = 0
    for name, tensor in state.items():
        kind, start, end = str(tensor.dtype).removeprefix("torch."), end, end + tensor.nbytes
        header[name] = {"dtype": _TYPES.get(kind, kind), "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with target.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in state.values():
            file.write(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)


def _own_tokenizer(form: Format, source: Path, target: Path) -> None:
    try:
        core, settings = form.rebuild(source, read_json(source.parent / "tokenizer_config.json", optional=True))
    except Exception as error:  # protobuf and the tokenizers library raise nothing narrower
        reason = f"{type(error).__name__}: {one_line(error, 200)}"
        sys.exit(f"it is damaged or incomplete ({reason}). Download it and tokenizer_config.json again")
    target.write_text(core.to_str(), "utf-8")
    target.with_name("tokenizer_config.json").write_text(json.dumps(settings), "utf-8")


def _tokenizer(folder: Path, target: Path) -> None:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        text = tokenizer.backend_tokenizer.to_str()
    except Exception as error:  # each kind of tokenizer fails in its own way
        reason = one_line(error, 200)
        sys.exit(f"transformers cannot read it ({reason}). Name another model's with the tokenizer option")
    target.write_text(text, "utf-8")


def main() -> None:
    kind, folder, target, *names = sys.argv[1:]
    try:
        if kind == "tokenizer" and (form := format_of(Path(folder), names)):
            _own_tokenizer(form, Path(folder) / names[0], Path(target) / "tokenizer.json")
        elif kind == "tokenizer":
            _tokenizer(Path(folder), Path(target) / "tokenizer.json")
        for name in names if kind == "weights" else ():
            _weights(Path(folder) / name, Path(target) / f"{name}.safetensors")
    except ImportError as error:
        sys.exit(f"{one_line(error, 200)}. Run `pip install {'torch' if kind == 'weights' else 'transformers'}`")
    except OSError as error:
        sys.exit(f"{one_line(error)}. Set ABREAST_CACHE_DIR to a writable folder with room")
