"""Installs the peers into a scratch folder, and converts a model for each. What is there already is kept."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from comparison.cells import PRECISIONS, SMALL

LLAMA = "llama-cpp-python==0.3.38"
_FOR_LLAMA = ["transformers", "sentencepiece", "diskcache", "scikit-build-core", "cmake", "ninja"]
PACKAGES = {
    "OpenVINO GenAI": ["openvino-genai", "optimum-intel[nncf]"],
    "CTranslate2": ["ctranslate2"],
    "transformers": ["transformers"],
}
ROOT = Path(__file__).parent.parent
QUIET = {"CI": "true", "NNCF_CI": "1"}
"""Turns off OpenVINO's telemetry."""


def run(*command, log, **env):
    with log.open("a") as file:
        done = subprocess.run(list(map(str, command)), stdout=file, stderr=file, env=os.environ | QUIET | env, cwd=ROOT)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed. See {log}.")


def install(scratch, torch, others=()):
    """llama.cpp with its server and converter, and the ``others`` among the peers. Returns their Python."""
    python, log = scratch / "venv/bin/python", scratch / "install.log"
    pip = python, "-m", "pip"
    if not (scratch / "llama.cpp.installed").exists():
        print(f"Building llama.cpp, which takes about ten minutes. See {log}.", flush=True)
        run(sys.executable, "-m", "venv", scratch / "venv", log=log)
        run(*pip, "install", torch, *_FOR_LLAMA, log=log)
        source_only = "--no-build-isolation", "--no-deps", "--no-binary", "llama-cpp-python"
        run(*pip, "download", *source_only, "-d", scratch, LLAMA, log=log)
        (source,) = scratch.glob("llama_cpp_python-*.tar.gz")
        with tarfile.open(source) as archive:
            archive.extractall(scratch, filter="data")
        _build(python, _with_working_amx(source), scratch / "build", log)
        (scratch / "llama.cpp.installed").touch()
    for name in others:
        if not (scratch / f"{name}.installed").exists():
            run(*pip, "install", torch, *PACKAGES[name], log=log)
            run(*pip, "uninstall", "-y", "torchvision", log=log)  # unused, and it need not match a CPU build of torch
            (scratch / f"{name}.installed").touch()
    return python


def _build(python, tree, build, log):
    """One native build serves both its server and its Python bindings."""
    cmake, path = python.with_name("cmake"), f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    off = [f"-DLLAMA_{it}=OFF" for it in ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI")]
    flags = "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON", *off
    run(cmake, "-S", tree / "vendor/llama.cpp", "-B", build, "-G", "Ninja", *flags, log=log, PATH=path)
    run(cmake, "--build", build, "--target", "llama-server", "--parallel", os.cpu_count(), log=log, PATH=path)
    (packages,) = python.parent.parent.glob("lib/python*/site-packages")
    shutil.copytree(tree / "llama_cpp", packages / "llama_cpp", dirs_exist_ok=True)
    (packages / "llama_cpp/lib").symlink_to(build / "bin")


def _with_working_amx(archive):
    """The unpacked source. GCC 12.2 drops the stores to AMX's configuration, and llama.cpp then crashes."""
    tree = archive.with_name(archive.name.removesuffix(".tar.gz"))
    file, load = tree / "vendor/llama.cpp/ggml/src/ggml-cpu/amx/mmq.cpp", "_tile_loadconfig(&tc);"
    file.write_text(file.read_text().replace(load, f'__asm__ volatile("" : : "m"(tc)); {load}'))
    return tree


def versions(python, others):
    listed = json.loads(subprocess.check_output([python, "-m", "pip", "list", "--format=json"], stderr=-3))
    known = {package["name"].replace("_", "-").lower(): package["version"] for package in listed}
    return dict([LLAMA.split("==")]) | {PACKAGES[name][0]: known[PACKAGES[name][0]] for name in others}


def converted(python, scratch, folder, engine, precision):
    """The path of the model in a peer's own format."""
    if engine == "Abreast" and PRECISIONS[precision] == precision:
        return converted(python, scratch, folder, "llama.cpp", precision)
    if engine in ("Abreast", "transformers"):
        return folder
    path, log = scratch / "models" / f"{folder.name}-{engine.split()[0]}-{precision}", scratch / "convert.log"
    path = path.with_name(path.name + ".gguf") if engine == "llama.cpp" else path
    if path.exists():
        return path
    path.parent.mkdir(exist_ok=True)
    shutil.rmtree(part := path.with_name(path.name + ".part"), ignore_errors=True)
    if engine == "llama.cpp" and precision == "16-bit":
        (tree,) = scratch.glob("llama_cpp_python-*/vendor/llama.cpp")
        if folder.name == SMALL:
            run(python, tree / "convert_hf_to_gguf.py", "--outtype", "f16", "--outfile", part, folder, log=log)
        else:
            run(python, "-m", "families_llama_cpp", "convert", tree, folder, part, "plain", log=log)
    elif engine == "llama.cpp":
        whole = converted(python, scratch, folder, engine, "16-bit")
        run(python, "-m", "families_llama_cpp", "quantize", whole, part, PRECISIONS[precision], "floats", log=log)
    elif engine == "CTranslate2":
        kind = "int8" if precision == "int8" else "float32"  # it has no 16-bit arithmetic on a CPU
        converter = python.with_name("ct2-transformers-converter")
        run(converter, "--model", folder, "--output_dir", part, "--quantization", kind, log=log)
    else:
        weights = ["fp16"] if precision == "16-bit" else [precision, *["--group-size", 64] * (precision == "int4")]
        task = "--task", "text-generation-with-past", "--weight-format", *weights
        run(python.with_name("optimum-cli"), "export", "openvino", "--model", folder, *task, part, log=log)
    return part.rename(path)
