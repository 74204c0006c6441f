"""This folder leads a job's PYTHONPATH, so every name in it but one starts with an underscore."""
