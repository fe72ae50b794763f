"""Weights that are kept as codes and scales, and the layers that compute with them."""
