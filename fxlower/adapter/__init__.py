"""Runs artifacts on torch tensors: what is checked of them, their layouts, and frozen weights."""
