"""Speculative decoding. A round drafts some tokens, and one step draws each of their positions as plain decoding would.

Drafts are kept while they equal the draws, so they decide only how many tokens a step gives.
"""
