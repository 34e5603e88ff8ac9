"""Opens a model, plans its memory and starts the backend that runs it."""
