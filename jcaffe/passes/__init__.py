"""Rewrites of a plan that apply on every platform. Each maps a plan to a plan."""
