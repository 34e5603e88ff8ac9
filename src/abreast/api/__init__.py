"""The public types of requests and their results."""
