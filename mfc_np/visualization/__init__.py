"""Drawings of results, terminal tables and the HTML report."""
