"""Which elements go where: pure functions of shapes and world size."""
