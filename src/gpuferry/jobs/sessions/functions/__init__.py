"""Remote functions: calls that are pickled here, and made by workers that are ordinary jobs."""
