"""Faster forms of the stages. Property tests hold each to its plain form."""
