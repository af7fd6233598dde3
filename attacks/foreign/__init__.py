"""Attacks whose loop is not ours: a user's function or class, or another library's."""
