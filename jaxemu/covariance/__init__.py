"""Covariance matrices that depend on parameters (Morrison & Schneider 2013)."""

import lazy_loader

# Importing this declares the parts that a model file may hold.
from jaxemu.covariance import emulator  # noqa: F401

# The public names are listed in __init__.pyi. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
