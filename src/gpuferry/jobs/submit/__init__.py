"""Gets a job onto its target: packs files, chooses hosts, and submits."""
