"""The order of a step, and what a rule may ask of it."""
