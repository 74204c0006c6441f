"""Interactive jobs that serve a client: shells, notebooks and remote functions."""
