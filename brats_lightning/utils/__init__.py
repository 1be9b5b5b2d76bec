"""Errors, logging, atomic writes, tables and threads."""
