"""Cosmology."""
