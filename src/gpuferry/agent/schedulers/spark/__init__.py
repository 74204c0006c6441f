"""Jobs on Spark: the driver is part of an ordinary job, and its barrier stage starts the nodes."""
