"""Detection and screening metrics, prediction files, and model complexity."""
