"""The two papers' experiments. Each sound attack is a plain `audit`."""
