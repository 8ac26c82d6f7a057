"""Scoring unlabelled cases, and choosing the next one."""
