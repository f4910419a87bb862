"""Survey observables."""
