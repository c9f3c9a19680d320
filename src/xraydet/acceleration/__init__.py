"""Speed optimizations, which are applied to a plain model from outside."""
