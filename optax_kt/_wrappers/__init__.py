"""Reductions of other problems to betting."""
