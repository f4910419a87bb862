"""Fast, differentiable emulators of simulations."""
