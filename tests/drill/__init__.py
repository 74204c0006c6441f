"""Many jobs under random faults, and what has to be true afterwards; see docs/reliability.md."""
