"""The loop that every front end trains through, and the adoption of their optimizers."""
