"""Power spectra for other codes: `cobaya`, `ccl`, `jax_cosmo` and `cosmosis_module`.

Each module imports its own host, so import the one that you need.
"""
