"""Runs inputs and row counts of many sizes through a few compiled programs."""
