"""Packs weights for the kernels, and keeps them in memory or on disk."""
