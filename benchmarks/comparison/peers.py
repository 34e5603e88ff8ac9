"""Installs the peers into a scratch folder, and converts a model for each. What is there already is kept."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

LLAMA = "llama-cpp-python==0.3.38"
PACKAGES = ["ctranslate2", "openvino-genai", "optimum-intel[nncf]", "sentencepiece", "cmake", "ninja"]
ROOT = Path(__file__).parent.parent
QUIET = {"CI": "true", "NNCF_CI": "1"}
"""Turns off OpenVINO's telemetry."""


def run(*command, log, **env):
    with log.open("a") as file:
        done = subprocess.run(list(map(str, command)), stdout=file, stderr=file, env=os.environ | QUIET | env, cwd=ROOT)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed. See {log}.")


def install(scratch, torch):
    """Returns the peers' Python."""
    python, log = scratch / "venv/bin/python", scratch / "install.log"
    if not (scratch / "installed").exists():
        print(f"Installing the peers and building llama.cpp, which takes about ten minutes. See {log}.", flush=True)
        pip = python, "-m", "pip"
        run(sys.executable, "-m", "venv", scratch / "venv", log=log)
        run(*pip, "install", torch, *PACKAGES, log=log)
        run(*pip, "uninstall", "-y", "torchvision", log=log)  # unused, and it need not match a CPU build of torch
        run(*pip, "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", scratch, LLAMA, log=log)
        (source,) = scratch.glob("llama_cpp_python-*.tar.gz")
        with tarfile.open(source) as archive:
            archive.extractall(scratch, filter="data")
        flags = "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DLLAMA_OPENSSL=OFF"
        run(
            *pip,
            "install",
            _with_working_amx(source),
            log=log,
            CMAKE_ARGS=flags,
            CMAKE_BUILD_PARALLEL_LEVEL=str(os.cpu_count()),
        )
        (scratch / "installed").touch()
    return python


def _with_working_amx(archive):
    """The unpacked source. GCC 12.2 drops the stores to AMX's configuration, and llama.cpp then crashes."""
    tree = archive.with_name(archive.name.removesuffix(".tar.gz"))
    file, load = tree / "vendor/llama.cpp/ggml/src/ggml-cpu/amx/mmq.cpp", "_tile_loadconfig(&tc);"
    file.write_text(file.read_text().replace(load, f'__asm__ volatile("" : : "m"(tc)); {load}'))
    return tree


def versions(python):
    listed = json.loads(subprocess.check_output([python, "-m", "pip", "list", "--format=json"], stderr=-3))
    known = {package["name"].replace("_", "-").lower(): package["version"] for package in listed}
    return {name: known[name] for name in ("llama-cpp-python", "openvino-genai", "ctranslate2", "transformers")}


def converted(python, scratch, folder, engine, precision):
    """The path of the model in a peer's own format."""
    if engine in ("Abreast", "transformers"):
        return folder
    path, log = scratch / "models" / f"{folder.name}-{engine.split()[0]}-{precision}", scratch / "convert.log"
    if path.exists():
        return path
    path.parent.mkdir(exist_ok=True)
    shutil.rmtree(part := path.with_name(path.name + ".part"), ignore_errors=True)
    if engine == "llama.cpp" and precision == "16-bit":
        (script,) = scratch.glob("llama_cpp_python-*/vendor/llama.cpp/convert_hf_to_gguf.py")
        run(python, script, "--outtype", "f16", "--outfile", part, folder, log=log)
    elif engine == "llama.cpp":
        whole = converted(python, scratch, folder, engine, "16-bit")
        run(python, "-m", "comparison.engines", "quantize", whole, part, precision, log=log)
    elif engine == "CTranslate2":
        kind = "int8" if precision == "int8" else "float32"  # it has no 16-bit arithmetic on a CPU
        converter = python.with_name("ct2-transformers-converter")
        run(converter, "--model", folder, "--output_dir", part, "--quantization", kind, log=log)
    else:
        weights = ["fp16"] if precision == "16-bit" else [precision, *["--group-size", 64] * (precision == "int4")]
        task = "--task", "text-generation-with-past", "--weight-format", *weights
        run(python.with_name("optimum-cli"), "export", "openvino", "--model", folder, *task, part, log=log)
    return part.rename(path)
