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
