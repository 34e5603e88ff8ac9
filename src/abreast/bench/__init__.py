"""Throughput and latency benchmarks, with vLLM's flags and reports."""
