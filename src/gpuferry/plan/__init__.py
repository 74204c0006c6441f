"""Turns what the user typed and what is in the project into a plan, without contacting a host."""
