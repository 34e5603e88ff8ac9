"""How a program names a weight, and how a backend reads it."""
