"""The state of unattended screening: which scans have a verdict, which are still arriving, and the recent rates."""
