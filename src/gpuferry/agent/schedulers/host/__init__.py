"""Jobs on a host that has no scheduler of its own, which wait in ferry's queue."""
