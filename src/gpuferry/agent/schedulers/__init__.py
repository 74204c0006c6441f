"""The four kinds of target, as peers behind the interface in `base`."""
