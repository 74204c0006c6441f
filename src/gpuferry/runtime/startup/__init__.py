"""Start-up hooks, first on a job's PYTHONPATH. Underscores keep them from hiding its modules."""
