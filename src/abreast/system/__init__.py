"""The host system: its cores, memory, GPUs, files and processes."""
