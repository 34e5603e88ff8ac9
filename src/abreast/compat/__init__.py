"""What a vLLM program needs beyond our own API, so that it ports by changing its import. No layer imports it."""
