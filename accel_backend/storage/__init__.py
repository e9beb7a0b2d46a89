"""What outlives a process: cached plans, and saved functions."""
