"""Timings of jaxcp beside its peers, and the study of Johansson et al."""
