"""Entering running containers."""
