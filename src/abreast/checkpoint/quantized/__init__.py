"""Quantized weights: the readers of other tools' formats, and quantizing at load.

All come out in one shape: unsigned codes, with a scale and a zero for each group of inputs (``weights/source.py``).
"""
