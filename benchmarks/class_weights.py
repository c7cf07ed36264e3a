"""Simulate `decide` on probabilities distorted by class weights, without training a model.

Run `python -m benchmarks.class_weights`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from jaxcp.conformal.calibration_outputs import LabeledOutputs
from jaxcp.decisions.class_offsets import compute_class_scores, fit_class_offsets
from jaxcp.decisions.risk_control import ErrorCurve, ErrorRateTarget

POPULATION_SIZE = 5000
RISK = 0.1


class Population(NamedTuple):
    true_probabilities: np.ndarray
    model_probabilities: np.ndarray

    @classmethod
    def create(
        cls, frequencies: Sequence[float], separation: float, weight_exponent: float
    ) -> Self:
        """Gaussian classes, each with the weight `frequency ** -weight_exponent` in the model."""
        generator, class_count = np.random.default_rng(0), len(frequencies)
        classes = generator.choice(class_count, POPULATION_SIZE, p=frequencies)
        features = generator.normal(separation * np.eye(class_count)[classes])
        logits = separation * features + np.log(frequencies)
        weighted_logits = logits - weight_exponent * np.log(frequencies)
        return cls(softmax(logits, axis=1), softmax(weighted_logits, axis=1))

    def draw_sample(
        self, row_count: int, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return random indices into the population, and a sampled class for each."""
        indices = generator.integers(POPULATION_SIZE, size=row_count)
        bounds = self.true_probabilities[indices, :-1].cumsum(axis=1)
        return indices, (generator.random((row_count, 1)) > bounds).sum(axis=1)


def simulate_decisions(
    population: Population, max_error: float, row_count: int, trial_count: int
) -> pd.Series:
    """Average over calibration sets of `row_count` rows, with error rates on the population."""
    generator = np.random.default_rng(1)
    true_probabilities, model_probabilities = population

    def evaluate_rule(
        probabilities: np.ndarray, rows: LabeledOutputs, offsets: np.ndarray | None = None
    ) -> tuple[float, bool]:
        calibration_scores = compute_class_scores(rows[0], offsets)
        scores = compute_class_scores(probabilities, offsets)
        is_error = calibration_scores.argmax(axis=1) != rows.targets
        curve = ErrorCurve.from_scores(calibration_scores.max(axis=1), is_error)
        accepted = scores.max(axis=1) >= curve.compute_threshold(ErrorRateTarget(max_error, RISK))
        errors = 1 - true_probabilities[np.arange(POPULATION_SIZE), scores.argmax(axis=1)]
        return accepted.mean(), errors[accepted].sum() > max_error * accepted.sum()

    def run_trial() -> dict[str, float]:
        indices, classes = population.draw_sample(row_count, generator)
        rows = LabeledOutputs(model_probabilities[indices], classes)
        offsets, (test_rows,) = fit_class_offsets([rows]) or (None, [rows])
        acceptance, is_violated = evaluate_rule(model_probabilities, test_rows, offsets)
        oracle_acceptance, _ = evaluate_rule(
            true_probabilities, LabeledOutputs(true_probabilities[indices], classes)
        )
        return {
            "is calibrated": offsets is not None,
            "fails": is_violated,
            "accepts": acceptance,
            "accepts without calibration": evaluate_rule(model_probabilities, rows)[0],
            "accepts with true probabilities": oracle_acceptance,
        }

    return pd.DataFrame([run_trial() for _ in range(trial_count)], dtype=float).mean()


def main() -> None:
    results = {}
    for frequencies, separation, max_error, weight_exponents in (
        ((0.89, 0.11), 0.8, 0.08, (0, 0.5, 1)),
        ((0.98, 0.02), 1.2, 0.012, (1,)),
        ((0.8, 0.15, 0.05), 1.2, 0.1, (0, 1)),
    ):
        for exponent in weight_exponents:
            population = Population.create(frequencies, separation, exponent)
            name = f"{frequencies}, max_error {max_error}, exponent {exponent}"
            results[name] = simulate_decisions(population, max_error, 1500, trial_count=1000)
    print(pd.DataFrame(results).T.round(3).to_string())


if __name__ == "__main__":
    main()
