"""Attacks that search a budget for a misclassified image, and stop at the first one."""
