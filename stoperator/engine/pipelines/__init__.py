"""Notices a crash in a pipeline, whose status the shell would throw away.

pipefail cannot tell a crash from `| head` or from a grep that finds nothing, and it changes what `&&` and `if` do.
So each such program gets a subshell with an exit trap, which only takes a note. The outer shell reads the notes.
"""
