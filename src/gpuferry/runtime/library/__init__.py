"""This folder ends a job's `sys.path`, so every name in it but one starts with an underscore."""
