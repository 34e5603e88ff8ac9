"""What is measured."""

from typing import NamedTuple


class Cell(NamedTuple):
    streams: int
    """0 for prefill."""
    tokens: int
    """Of the prompt; when decoding, those that each stream has before it begins."""
    steps: int = 0


CELLS = {
    "prefill": Cell(0, 512),
    "1 stream": Cell(1, 128, 64),
    "16 streams": Cell(16, 128, 32),
    "depth 8,192": Cell(1, 8192, 64),
}
*USUAL, DEEP = CELLS
PRECISIONS = {"16-bit": "F16", "int8": "Q8_0", "int4": "Q4_0", "Q4_K_M": "Q4_K_M"}
"""Ours, and llama.cpp's type beside each. Under the same name, both engines read one file."""
SMALL, DENSE, HYBRID, MIXTURE = "SmolLM2-135M", "Qwen3-0.6B", "Qwen3.5-0.8B", "Qwen3-30B-A3B"
ROWS = {
    **{(SMALL, it): USUAL for it in ("16-bit", "int8", "int4")},
    **{(DENSE, it): [*CELLS] if it == "int8" else USUAL for it in PRECISIONS},
    (HYBRID, "int4"): USUAL,
    **{(MIXTURE, it): USUAL for it in ("16-bit", "int8", "int4")},
}
QUICK = {(SMALL, "int8"): USUAL, (DENSE, "int8"): USUAL, (DENSE, "Q4_K_M"): USUAL, (HYBRID, "int4"): USUAL}
