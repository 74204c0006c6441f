"""A job of several tasks: one coordinator, and on each machine a node that does as it is told."""
