"""Loads each rank's part of a model from files, so that no rank has to hold all of it."""
