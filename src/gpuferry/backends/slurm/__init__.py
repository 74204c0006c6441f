"""A Slurm cluster, reached through a login node."""
