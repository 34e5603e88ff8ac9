"""A model as a flat list of coarse ops, and the passes over that list."""
