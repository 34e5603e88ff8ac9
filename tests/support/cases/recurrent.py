"""Families with a recurrent state."""

CASES = {}
