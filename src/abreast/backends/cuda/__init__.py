"""The torch backend on a card: Triton kernels in place of plain ops, and decoding steps as CUDA graphs."""
