"""Prints the assembly of kernels for a CPU that this machine need not be. Takes the CPU's name, and the kernels'."""

import json
import os
import sys

from llvmlite import binding

from abreast.backends.cpu.compiler import build
from abreast.backends.cpu.compiler.target import Target

AVX2 = "+avx,+avx2,+fma,+f16c"
CPUS = {
    "znver3": ("x86_64", AVX2),
    "skylake-avx512": ("x86_64", f"{AVX2},+avx512f,+avx512bw"),
    "icelake-server": ("x86_64", f"{AVX2},+avx512f,+avx512bw,+avx512vnni"),
    "sapphirerapids": ("x86_64", f"{AVX2},+avx512f,+avx512bw,+avx512vnni,+amx-tile,+amx-int8"),
    "znver5": ("x86_64", f"{AVX2},+avx512f,+avx512bw,+avx512vnni"),
    "alderlake": ("x86_64", f"{AVX2},+avxvnni"),
    "neoverse-n1": ("aarch64", "+neon,+dotprod"),
}


def hide_arm_from_numba():
    """It compiles each kernel for this machine too. To it, Arm's instructions are functions that it never calls."""
    from abreast.backends.cpu.kernels import products

    call, parse = products.call, binding.parse_assembly

    def disguised(b, name, *arguments):
        if name != (other := name.replace("llvm.aarch64", "hidden.aarch64")):
            binding.add_symbol(other, 1)
        return call(b, other, *arguments)

    def restored(text, *arguments):
        ours = sys._getframe(1).f_code is build.optimised_module.__code__
        return parse(text.replace("hidden.aarch64", "llvm.aarch64") if ours else text, *arguments)

    products.call, binding.parse_assembly = disguised, restored


def main(cpu, *names):
    architecture, features = CPUS[cpu]
    os.environ.update(NUMBA_OPT="0", NUMBA_LOOP_VECTORIZE="0")
    if architecture == "x86_64":  # Numba makes code of its own too, which is never run
        os.environ.update(NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(f"{architecture}-unknown-linux-gnu")
    Target.host = lambda: Target(cpu, features)
    Target.x86, Target.arm = architecture == "x86_64", architecture == "aarch64"
    machine = target.create_target_machine(cpu=cpu, features=build.features_of(Target.host()), opt=3)
    hide_arm_from_numba()
    print(json.dumps({name: machine.emit_assembly(build.optimised_module(name, machine)) for name in names}))


if __name__ == "__main__":
    main(*sys.argv[1:])
