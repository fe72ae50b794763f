"""Reads DeepSpeed's checkpoints without DeepSpeed, and shows them as if they were ours."""
