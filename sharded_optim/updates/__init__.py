"""The device's part of a step: measure the gradients, take a rule's statistics, and update."""
