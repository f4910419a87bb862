"""What a fitted emulator is."""
