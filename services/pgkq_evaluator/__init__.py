"""The reward server, and the back ends that it gets scores from."""
