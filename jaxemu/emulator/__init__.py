"""What a fitted emulator is.

An `Emulator` is a sum of `Layer`s, each a basis with Gaussian processes for its weights. A
`Surface` puts splines through the outputs of emulators, and a `Composite` is a sum of surfaces.
"""
