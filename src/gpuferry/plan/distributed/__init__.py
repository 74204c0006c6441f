"""The shape of a distributed job, from its options and from what its script does."""
