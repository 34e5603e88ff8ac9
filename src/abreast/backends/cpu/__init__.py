"""The CPU backend: Numba kernels, walked by a standing pool of threads in one native call."""
