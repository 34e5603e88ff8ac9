"""The torch backend: a loop over the ops, on any torch device. Its plain ops are the reference for all others."""
