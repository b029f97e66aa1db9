"""Plumbing: trees, dtypes, argument checks, and sums across shards."""
