"""Utilities that are independent of nets and layers."""
