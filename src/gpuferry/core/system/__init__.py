"""Errors, files, records, processes and locks: what any part of ferry needs of the system."""
