"""Latent attention."""

CASES = {}
