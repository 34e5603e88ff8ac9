"""Gives the address of each kernel: already loaded, from the disk cache, or freshly compiled."""

import base64
import subprocess
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

from abreast.backends.cpu.compiler import build
from abreast.backends.cpu.compiler.cache import KernelCache
from abreast.backends.cpu.compiler.target import Target
from abreast.core.errors import BackendError, one_line
from abreast.core.notices import progress
from abreast.core.sizes import MIB
from abreast.system import host
from abreast.system.children import python_command

_COMPILER_BYTES = 400 * MIB
_MOST_COMPILERS = 4
_loaded: dict[Target, dict[str, int]] = {}
_lock = threading.Lock()


def load_kernels(names: Collection[str], target: Target) -> dict[str, int]:
    with _lock:
        addresses = _loaded.setdefault(target, {})
        if missing := sorted(set(names) - addresses.keys()):
            addresses |= _link(_object_code(missing, target), target)
        return {name: addresses[name] for name in names}


def _object_code(names: list[str], target: Target) -> dict[str, bytes]:
    cache = KernelCache(target)
    found = {name: code for name in names if (code := cache.read(name))}
    if len(found) == len(names):
        return found
    with cache.compiling():
        found = {name: code for name in names if (code := cache.read(name))}
        missing = [name for name in names if name not in found]
        room = max(1, host.memory().free // _COMPILER_BYTES)
        count = min(len(missing), host.default_threads(), room, _MOST_COMPILERS)
        label, style = "compiling kernels for this CPU (once)", "{desc}: {n}/{total} |{bar:20}| {elapsed}"
        with progress(label, len(missing), show=count > 0, delay=0, bar_format=style) as bar:
            guard = threading.Lock()

            def keep(name: str, code: bytes) -> None:
                with guard:
                    found[name] = code
                    cache.write(name, code)
                    bar.update()

            with ThreadPoolExecutor(max(1, count)) as threads:
                list(threads.map(lambda index: _compile(missing[index::count], target, keep), range(count)))
    return found


def _compile(names: list[str], target: Target, keep: Callable[[str, bytes], None]) -> None:
    command = python_command(build.__name__, target.name, target.features, *names)
    said, done = "it stopped without a word", 0
    try:
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as child:
            for line in child.stdout or ():
                if line.startswith(b"kernel ") and line.endswith(b"\n"):
                    keep(names[done], base64.b64decode(line.split()[1]))
                    done += 1
                elif line.strip():
                    said = line.decode(errors="replace")
    except OSError as error:
        said = f"{command[0]} cannot be started: {error.strerror}"
    if done < len(names):
        raise BackendError(f"Numba could not compile the kernel {names[done]} for {target.name} ({one_line(said)})")


def _link(objects: dict[str, bytes], target: Target) -> dict[str, int]:
    from llvmlite import binding

    machine = build.target_machine(target)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    for code in objects.values():
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    addresses = {name: int(engine.get_function_address(name)) for name in objects}
    engine.detach()  # never freed: at exit, a pool's threads may still be inside this code
    if not all(addresses.values()):
        raise BackendError(f"LLVM could not load the kernels for {target.name}")
    return addresses
