"""The Python API. Like `cli`, it parses the user's options and calls `jobs`."""
