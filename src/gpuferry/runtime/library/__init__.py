"""Modules at the end of a job's `sys.path`. An underscore keeps their names apart from its own."""
