"""How an emulator is fitted."""
