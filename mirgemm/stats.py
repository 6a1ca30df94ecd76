"""What an engine has done so far, and what it is doing."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Stats:
    steps: int = 0
    prompt_tokens: int = 0  # of the requests that have started, once however many samples each has
    cached_tokens: int = 0  # of those, the ones that the prefix cache had
    computed_tokens: int = 0  # that went through the model: prompts, answers, and what was computed again
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    host_seconds: float = 0.0  # of the engine's thread in steps, less its waits for the GPU
    # These three are not counters: they hold for this moment.
    running: int = 0  # sequences
    waiting: int = 0
    kv_cache_usage: float = 0.0  # the share that running sequences hold
