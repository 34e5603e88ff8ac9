"""Decides what each step computes. It deals in integers: no device, no text and no I/O."""
