"""Any number of requests in bounded memory, in a job that can be resumed.

source (json_lines, tables) -> Line -> Task (records, openai_batch) -> Answerer -> Result -> output (state, progress)
"""
