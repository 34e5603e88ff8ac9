"""Compiles kernels to object code. It runs as a child process, so that Numba's memory and start-up time stay out of
the engine, and a crash inside LLVM is an error that can be reported."""

import base64
import importlib
import os
import sys
from typing import Any

from abreast.backends.cpu.compiler.target import Target


def features_of(target: Target) -> str:
    """On Intel's CPUs LLVM would split each vpdpwssd in two, for a shorter latency that a tile has no use for."""
    return target.features + (",+fast-dpwssd" if target.x86 and target.multiplies_bytes else "")


def target_machine(target: Target) -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # The code and relocation models that Numba gives its own JIT.
    model = "static" if target.x86 else "pic" if binding.get_process_triple().startswith("p") else "default"
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=target.name, features=features_of(target), opt=3, reloc=model, codemodel="jitdefault", jit=True
    )


def optimised_module(name: str, machine: Any) -> Any:
    """``module.function``, or ``module.function.argument`` for one from a factory, as a module with one symbol."""
    import numba
    from llvmlite import binding

    module_name, function_name, *arguments = name.split(".", 2)
    function = getattr(importlib.import_module(f"abreast.backends.cpu.kernels.{module_name}"), function_name)
    function = function(*arguments) if arguments else function
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    compiled = numba.cfunc(signature, error_model="numpy", _nrt=False)(function)

    module = binding.parse_assembly(compiled.inspect_llvm())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == compiled.native_name:
            symbol.name = name
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    outside = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    if outside:
        raise RuntimeError(f"the kernel {name} needs {', '.join(outside)}, but must stand alone")
    return module


def main() -> None:
    """Takes the target and the kernels' names, and prints a line for each kernel as it is done."""
    cpu, features, *names = sys.argv[1:]
    for variable in [variable for variable in os.environ if variable.startswith("NUMBA_")]:
        del os.environ[variable]
    # Numba only lowers; optimised_module optimises, once.
    os.environ.update(NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features, NUMBA_OPT="0", NUMBA_LOOP_VECTORIZE="0")
    machine = target_machine(Target(cpu, features))
    for name in names:
        code = machine.emit_object(optimised_module(name, machine))
        print("kernel", base64.b64encode(code).decode(), flush=True)
