"""One machine's part in a distributed job: its GPUs and its tasks."""
