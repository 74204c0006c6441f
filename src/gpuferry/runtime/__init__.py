"""Code that runs inside the job's own Python, which may be as old as 3.6."""
