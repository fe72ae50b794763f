"""How moments and master weights are stored, in plain torch. The kernels mirror these."""
