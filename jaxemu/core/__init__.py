"""What every model shares: its parameters, its prediction and its file."""
