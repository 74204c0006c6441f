"""The values that pass between client and agent, and are stored: plans, states, facts, trees."""
