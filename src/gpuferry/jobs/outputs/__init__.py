"""Fetches a job's outputs and its record to the user's machine."""
