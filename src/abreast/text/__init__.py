"""The one path between text and tokens."""
