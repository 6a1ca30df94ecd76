"""Tokens in, tokens out. `thread` is the way in, and `core` is the loop: schedule, pack a step, run it, commit."""
