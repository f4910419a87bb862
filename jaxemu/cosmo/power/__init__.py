"""Matter power spectra."""
