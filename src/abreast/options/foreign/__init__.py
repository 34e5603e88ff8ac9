"""Other tools' options: accepted with a notice if they cannot change the result, and otherwise refused."""

from abreast.options.foreign.calls import CALL_OPTIONS, SAMPLING_OPTIONS, foreign_keywords
from abreast.options.foreign.commands import BENCH_OPTIONS, EVAL_OPTIONS, SERVE_BENCH_OPTIONS
from abreast.options.foreign.engine import ENGINE_OPTIONS
from abreast.options.foreign.entry import Foreign, ignored, refused

__all__ = [
    "BENCH_OPTIONS",
    "CALL_OPTIONS",
    "ENGINE_OPTIONS",
    "EVAL_OPTIONS",
    "SAMPLING_OPTIONS",
    "SERVE_BENCH_OPTIONS",
    "Foreign",
    "foreign_keywords",
    "ignored",
    "refused",
]
