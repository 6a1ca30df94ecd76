"""Any number of requests in bounded memory: records, the lines of a file, and an output that can be resumed."""
