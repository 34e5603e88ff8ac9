"""Decides what each step computes. It deals in token ids and page numbers, and knows no device and no text."""
