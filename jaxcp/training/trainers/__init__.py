"""Trainers, each of which fits one kind of estimator and converts it to a `Model`."""
