"""The way of a gradient from backward to the rank that updates its weight."""
