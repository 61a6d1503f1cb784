"""The components of `multifc.trainer`: labelled windows, samplers, and the backward pass."""
