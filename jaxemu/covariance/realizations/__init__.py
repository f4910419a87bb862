"""Fitting a covariance to mock realizations."""
