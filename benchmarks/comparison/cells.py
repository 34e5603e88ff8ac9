"""What is measured."""

PROMPT, DEPTH, STREAMS, REPLY = 128, 2048, 16, 16
CACHED = 8192
"""The tokens in Abreast's cache. It is then resident after a round or two, as llama.cpp's is from its start."""
PREFILL = "prefill"
DECODES = {"decode": (1, PROMPT), "16 streams": (STREAMS, PROMPT), "depth 2048": (1, DEPTH)}
"""Each one's streams, and the tokens that each has before it decodes."""
CELLS = (PREFILL, *DECODES)
PRECISIONS = ("16-bit", "int8", "int4")
