"""Thin adapters to other tools. Each needs an optional extra."""
