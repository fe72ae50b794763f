"""Runs the GPU tests and benchmarks in calls of limited length, each going on from the last."""
