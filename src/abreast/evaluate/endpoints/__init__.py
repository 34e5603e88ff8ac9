"""An OpenAI-compatible server as a model."""
