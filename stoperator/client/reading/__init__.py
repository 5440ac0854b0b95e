"""The parts of `stoperator.client.reader`."""
