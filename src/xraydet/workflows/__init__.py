"""One function for each command, from a config to a result."""
