"""From what the user typed and what is in the project, to a plan. Nothing here reaches a host."""
