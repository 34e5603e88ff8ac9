"""Finds the examples in the README and the docs, and runs them as a reader would."""
