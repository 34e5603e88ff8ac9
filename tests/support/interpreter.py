"""Defines the Triton kernels for the interpreter, and spares it two chores that take most of its time."""

import dataclasses
import os
from unittest import mock


def define_kernels():
    """Triton reads its switch when it defines a kernel, so this must come before anything else imports it."""
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        from triton.runtime import interpreter

        import abreast.backends.cuda.kernels  # noqa: F401

    builder, patch, known = interpreter.interpreter_builder, interpreter._patch_lang, []
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # it asserts only when debugging
    launch = interpreter.GridExecutor.__call__

    def patch_once(function):
        """It would patch the language anew for each call within a kernel."""
        if function.__module__ not in known:
            known.append(function.__module__)
            return patch(function)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = lambda *given, **named: (known.clear(), launch(*given, **named))[1]


def mend_bfloat16(monkeypatch):
    """The interpreter holds bfloat16 as its bits, and computes on those. This mends its arithmetic, but not its dot."""
    import numpy as np
    import torch
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    binary, cast = InterpreterBuilder.binary_op, InterpreterBuilder.cast_impl

    def converted(builder, held, to):
        if held.dtype.scalar == tl.bfloat16:
            held = TensorHandle((held.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if to.scalar != tl.bfloat16:
            return cast(builder, held, to)
        return TensorHandle(torch.tensor(held.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def computed(builder, left, right, op):
        if left.dtype.scalar != tl.bfloat16:
            return binary(builder, left, right, op)
        wide = (converted(builder, it, tl.float32) for it in (left, right))
        return converted(builder, binary(builder, *wide, op), tl.bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", converted)
    monkeypatch.setattr(InterpreterBuilder, "binary_op", computed)
