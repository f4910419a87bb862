"""Splines, quadrature, linear algebra, the optimiser and the sampler."""
