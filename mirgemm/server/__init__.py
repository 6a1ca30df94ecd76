"""OpenAI's API over `AsyncLLM`. `requests`, `responses`, `errors` and `limits` need none of the `serve` extra."""
