"""Runs compiled kernels: the buffers, the tables of work and the threads."""
