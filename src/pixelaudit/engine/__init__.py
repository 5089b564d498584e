"""Takes an audit from its check to its stored outcomes: shards, resuming and Ray."""
