"""Training the papers' networks, and hardening a user's."""
