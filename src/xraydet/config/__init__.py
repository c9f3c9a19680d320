"""The validated config classes, and their composition with Hydra."""
