"""Start-up hooks, first on a job's PYTHONPATH. An underscore keeps a name from hiding its own."""
