"""The GPU benchmark: correctness, and then epochs, latency and time to accuracy against the peers."""
