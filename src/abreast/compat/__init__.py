"""What a vLLM program needs beyond our own API, so that it ports by changing its import. Nothing else imports it."""
