"""Jobs under Slurm. Every command, flag and format in here is in Slurm 20.11 and later."""
