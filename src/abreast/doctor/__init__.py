"""Whether a model will run here, and if not, why. It takes the engine's own steps, short of loading."""
