"""Speculative decoding: a draft proposes several tokens, and one sweep of the true weights checks them all."""
