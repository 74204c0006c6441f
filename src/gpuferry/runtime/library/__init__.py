"""Modules at the end of a job's `sys.path`. Underscores avoid clashes with the job's modules."""
