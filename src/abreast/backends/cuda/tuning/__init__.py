"""The first start on a GPU times a few candidates for each stage, and keeps the fastest that is right."""
