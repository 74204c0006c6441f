"""The process that starts, watches and stops all tasks of a distributed job."""
