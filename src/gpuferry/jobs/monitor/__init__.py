"""Keeping the state of all targets fresh, for `top` and `ui`."""
