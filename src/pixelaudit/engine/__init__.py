"""Runs attacks: batches their asks, enforces their budgets and verifies their successes."""
