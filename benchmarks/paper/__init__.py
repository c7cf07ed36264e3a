"""The study of Johansson, Boström, Löfström and Linusson (Machine Learning 97, 2014).

Run it with `python -m benchmarks.paper`; docs/paper.md describes it.
"""
