"""Getting a job onto its target: packing files, choosing hosts, and submitting."""
