"""`make gpu-check`: all that only a GPU can show, within a time limit, as one report. docs/gpu.md describes it."""
