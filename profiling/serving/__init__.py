"""The load generator: traffic through `mirgemm serve`, beside the same traffic offline."""
