"""Evens out channels of very different sizes by exact powers of two, before anything rounds them."""
