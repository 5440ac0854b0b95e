"""What runs in the script's own interpreter. It imports nothing else of ours, so it works in any environment."""
