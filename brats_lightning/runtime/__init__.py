"""Devices, processes and clusters."""
