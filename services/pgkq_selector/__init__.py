"""Chooses the episodes to pay for, buys their scores, and keeps the ledger."""
