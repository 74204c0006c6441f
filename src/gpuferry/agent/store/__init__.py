"""What ferry keeps on a host's disk: job folders, blobs, working copies, outputs and logs."""
