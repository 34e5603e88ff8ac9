"""What is measured."""

PROMPT, DEPTH, STREAMS, REPLY = 128, 2048, 16, 16
PREFILL = "prefill"
DECODES = {"decode": (1, PROMPT), "16 streams": (STREAMS, PROMPT), "depth 2048": (1, DEPTH)}
"""Each one's streams, and the tokens that each has before it decodes."""
CELLS = (PREFILL, *DECODES)
PRECISIONS = ("16-bit", "int8", "int4")
