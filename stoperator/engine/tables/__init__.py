"""The tables protocol: one process, which prints freely, and has whole tables over a channel of its own."""
