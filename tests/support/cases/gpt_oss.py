"""gpt-oss."""

CASES = {}
