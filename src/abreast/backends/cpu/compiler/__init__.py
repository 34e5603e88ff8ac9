"""Compiles kernels for this CPU, caches them and loads them."""
