"""This rank's optimizer state, and its way into and out of state dicts."""
