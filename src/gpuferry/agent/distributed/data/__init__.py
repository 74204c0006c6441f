"""The data of a distributed job: where its partitions are, and copies of the chief's files."""
