"""Wall time and memory, through each interface and beside RLlib and Stable-Baselines3.

Nothing is cached: each table is measured in one go, and wants the machine to itself.
"""
