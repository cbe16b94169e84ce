"""Back ends: the arrays and operations against which kernels and solvers are written."""
