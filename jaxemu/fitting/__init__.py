"""How an emulator is fitted. `fit.py` is the place to start reading."""
