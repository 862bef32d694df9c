"""The policy, and rollouts that return no rewards."""
