"""Keeps optimizer state off the device, and streams it past a kernel."""
