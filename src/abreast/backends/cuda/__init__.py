"""The torch backend on a GPU: Triton kernels in place of plain ops, and steps as CUDA graphs."""
