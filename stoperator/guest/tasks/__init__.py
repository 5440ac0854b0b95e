"""What a job's script runs on: the adapters, and their end of the channel."""
