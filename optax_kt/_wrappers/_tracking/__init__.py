"""Followers that forget, and a referee who blends them with the wrapped optimizer."""
