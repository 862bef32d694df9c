"""Environments, rewards and servers that the tests share."""
