import functools
import http.server
import itertools
import threading

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_friedman1

from benchmarks.paper import data, models, network, ranking
from benchmarks.paper.__main__ import main, rerun_undercovering_setups
from benchmarks.paper.journal import Journal
from benchmarks.paper.peers import PEERS
from benchmarks.paper.protocol import (
    LEVELS,
    Dataset,
    Protocol,
    SetupOutput,
    count_calibration_rows,
    make_fold,
)
from benchmarks.paper.published import PUBLISHED
from benchmarks.paper.results import RERUN_REPEATS, Results
from benchmarks.paper.setups import LIBRARY
from benchmarks.paper.study import compute_metrics, run_study

SMALL_PROTOCOL = Protocol(folds=3, trees=40)


def make_dataset(name, noise=1.0, row_count=600):
    return Dataset(name, *make_friedman1(row_count, 5, noise=noise, random_state=len(name)))


def write_csv(path, *columns):
    np.savetxt(path, np.column_stack(columns), delimiter=",", header="names")


def predict_marginal(fold, shrink=0.0):
    """Predict the marginal quantiles, ignoring the features."""
    bounds = np.quantile(fold.y, [[(1 - c) / 2 + shrink, (1 + c) / 2 - shrink] for c in LEVELS])
    row_count = len(fold.X_test)
    return SetupOutput(
        np.full(row_count, fold.y.mean()), np.repeat(bounds[:, None], row_count, axis=1)
    )


@pytest.fixture(scope="module")
def fold_and_targets():
    return make_fold(make_dataset("one"), SMALL_PROTOCOL, 0, 0)


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal.sqlite", SMALL_PROTOCOL)


def run_command(directory, *arguments):
    paths = ["--data", directory, "--cache", directory / "cache", "--output", directory / "out"]
    main([*map(str, paths), "--folds=3", "--trees=40", "--repeats=1", "--jobs=1", *arguments])


@pytest.mark.slow
def test_a_small_study_writes_every_table(tmp_path):
    for name, X, y in (make_dataset("low", 0.5), make_dataset("high", 2)):
        write_csv(tmp_path / f"{name}.csv", X, y)
    custom_setup = f"{__name__}:predict_marginal"
    run_command(tmp_path, "--setups", "published", "sweep", "absolute")
    run_command(tmp_path, "--setups", custom_setup)

    results = pd.read_csv(tmp_path / "out/paper.csv")
    assert " ".join(results) == "dataset setup confidence error_rate mean_width interval_score"
    assert set(results["setup"]) == {*PUBLISHED, "absolute", custom_setup}
    assert len(results) == 2 * 11 * 3
    means = results.query("confidence == 0.9").groupby("setup").mean(numeric_only=True)
    assert means["error_rate"].between(0.06, 0.13).all()
    assert means["mean_width"].idxmax() == custom_setup
    np.testing.assert_allclose(means.loc["absolute"], means.loc["RFo"], rtol=1e-4)
    tables = (tmp_path / "out/paper_tables.md").read_text()
    assert all(f"## Table {number}" in tables for number in range(1, 10))
    assert "None." not in tables.split("## Means")[0]
    assert (tmp_path / "out/paper_widths.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--setups", "RFx"], "no setup 'RFx'"),
        (["--setups", "benchmarks.paper:absent"], "Cannot import"),
        (["--datasets", "absent"], "Choose from: flat, tiny, words"),
        (["--datasets", "words"], "rows of numbers"),
        (["--datasets", "flat"], "target that varies"),
        (["--datasets", "tiny"], "fewer rows than folds"),
        (["--folds", "1"], "at least 2"),
    ],
)
def test_command_reports_invalid_arguments(tmp_path, capsys, arguments, message):
    for name, text in {"tiny": "1,2\n3,4", "flat": "1,2\n3,2", "words": "1,2\nthree,4"}.items():
        (tmp_path / f"{name}.csv").write_text(f"x,y\n{text}\n")
    with pytest.raises(SystemExit):
        run_command(tmp_path, *arguments)
    assert message in capsys.readouterr().err


def test_folds_test_every_row_once_and_change_with_the_repeat():
    dataset = Dataset("rows", np.arange(100.0)[:, None], np.arange(100.0))
    folds = [make_fold(dataset, SMALL_PROTOCOL, 0, fold_index) for fold_index in range(3)]
    assert sorted(np.concatenate([fold.X_test[:, 0] for fold, _ in folds])) == list(range(100))
    for fold, targets in folds:
        assert sorted([*fold.X[:, 0], *fold.X_test[:, 0]]) == list(range(100))
        np.testing.assert_allclose(targets, fold.X_test[:, 0] / 99)
    assert set(make_fold(dataset, SMALL_PROTOCOL, 1, 0)[1]) != set(folds[0][1])


def test_experiment_2_leaves_the_targets_unscaled():
    fold, _ = make_fold(make_dataset("one"), SMALL_PROTOCOL.as_experiment_2(), 0, 0)
    assert fold.y.max() > 20
    np.testing.assert_array_equal(
        PUBLISHED["kNNc"](fold).intervals, PUBLISHED["kNNc"](fold, gamma=0.5, rho=0.5).intervals
    )


def test_calibration_row_count_follows_the_papers_formula():
    assert [count_calibration_rows(rows) for rows in (100, 455, 799, 7372)] == [25, 99, 99, 1799]


def test_setups_share_fitted_forests(monkeypatch):
    row_counts, fit = [], models.RandomForestRegressor.fit
    monkeypatch.setattr(
        models.RandomForestRegressor,
        "fit",
        lambda *args: row_counts.append(len(args[1])) or fit(*args),
    )
    fold, _ = make_fold(make_dataset("one"), SMALL_PROTOCOL, 0, 0)
    for setup in (*PUBLISHED.values(), LIBRARY["absolute"]):
        setup(fold)
    assert row_counts == [301, 400]


def find_neighbors_brute_force(fold, reference_rows, k):
    rows = np.vstack([fold.X, fold.X_test]) / fold.X[reference_rows].std(axis=0)
    distances = np.linalg.norm(rows[:, None] - rows[None, : len(fold.y)], axis=2)
    np.fill_diagonal(distances, np.inf)
    distances[:, : reference_rows.start or 0] = np.inf
    return np.sort(distances)[:, :k], np.argsort(distances)[:, :k]


def assert_calibrated(output, fold, prediction, sigma, count_calibration_rows):
    """The 95% interval is prediction ± q sigma."""
    scores = np.sort(
        np.abs(fold.y - prediction[:400])[count_calibration_rows]
        / sigma[:400][count_calibration_rows]
    )
    margin = scores[-(-(len(scores) + 1) * 19 // 20) - 1] * sigma[400:]
    expected = np.column_stack([prediction[400:] - margin, prediction[400:] + margin])
    np.testing.assert_allclose(output.intervals[1], expected, atol=1e-4)


def test_rfok_matches_its_definition(fold_and_targets):
    fold, _ = fold_and_targets
    forest = models.RandomForestRegressor(oob_score=True, **models.get_forest_parameters(fold))
    prediction = np.append(forest.fit(fold.X, fold.y).oob_prediction_, forest.predict(fold.X_test))
    errors = np.abs(fold.y - forest.oob_prediction_)
    distances, indices = find_neighbors_brute_force(fold, slice(None), 45)
    sigmas = [
        0.01 + np.average(errors[indices[:, :k]], 1, 1 / distances[:, :k]) for k in range(1, 46)
    ]
    best = min(sigmas, key=lambda sigma: np.sort(errors / sigma[:400])[380] * sigma[:400].mean())
    assert_calibrated(PUBLISHED["RFok"](fold), fold, prediction, best, slice(None))


def test_knnc_matches_its_definition(fold_and_targets):
    fold, _ = fold_and_targets
    distances, indices = find_neighbors_brute_force(fold, slice(99, None), 25)
    difficulties = distances.sum(axis=1), fold.y[indices].std(axis=1)
    sigma = sum(np.exp(difficulty / np.median(difficulty[99:400])) for difficulty in difficulties)
    prediction = np.average(fold.y[indices], 1, 1 / distances)
    assert_calibrated(PUBLISHED["kNNc"](fold), fold, prediction, sigma, slice(99))


def test_rfia_learns_from_the_proper_training_rows_alone(fold_and_targets):
    fold, _ = fold_and_targets
    rows = np.vstack([fold.X, fold.X_test])
    prediction = models.fit_proper_forest(fold).predict(rows)
    design = np.column_stack([rows, np.ones(600)])
    weights = np.linalg.lstsq(design[99:400], np.log(np.abs(fold.y - prediction[:400]))[99:])[0]
    sigma = np.exp(design @ weights) + 0.01
    assert_calibrated(PUBLISHED["RFia"](fold), fold, prediction, sigma, slice(99))


def test_duplicate_rows_exclude_self_matches_and_give_finite_intervals():
    _, X, y = make_dataset("one", row_count=6)
    fold, _ = make_fold(
        Dataset("copies", X.repeat(100, axis=0), y.repeat(100)), SMALL_PROTOCOL, 0, 0
    )
    _, indices = models.find_neighbors(fold, slice(None), 45)
    assert not (indices == np.arange(600)[:, None]).any()
    assert all(np.isfinite(setup(fold).intervals).all() for setup in PUBLISHED.values())


@pytest.mark.slow
def test_the_network_beats_the_forest_on_a_smooth_function(fold_and_targets):
    fold, targets = fold_and_targets
    errors = {name: np.std(PUBLISHED[name](fold).prediction - targets) for name in ("ANN", "RFi")}
    assert errors["ANN"] < 0.7 * errors["RFi"]


def test_the_networks_jacobian_matches_finite_differences():
    generator = np.random.default_rng(0)
    inputs, weights = (
        generator.normal(size=(7, 3)),
        generator.normal(size=4 * network.HIDDEN_UNIT_COUNT + 1),
    )
    perturbed = np.array(
        [network.compute_outputs(weights + step, inputs) for step in 1e-7 * np.eye(81)]
    )
    expected = (perturbed - network.compute_outputs(weights, inputs)).T / 1e-7
    np.testing.assert_allclose(network.compute_jacobian(weights, inputs), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PEERS, "adaptive"])
def test_baselines_give_valid_intervals(name, fold_and_targets):
    pytest.importorskip(name.split()[0].lower().replace("-", "_") if name in PEERS else "jaxcp")
    fold, targets = fold_and_targets
    records = pd.DataFrame(compute_metrics((PEERS | LIBRARY)[name](fold), targets)).set_index(
        "confidence"
    )
    assert records.at[0.95, "error_rate"] < 0.12
    assert records.at[0.95, "mean_width"] < 0.8


@pytest.mark.slow
def test_an_interrupted_study_resumes_with_the_same_results(journal, tmp_path):
    datasets, calls = [make_dataset("one"), make_dataset("three")], []

    def interrupt_fifth_call(fold):
        calls.append(fold.seed)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return predict_marginal(fold)

    with pytest.raises(KeyboardInterrupt):
        run_study(journal, datasets, {"custom": interrupt_fifth_call})
    assert set(Results(journal.read_records(datasets), 3, 1).runs["dataset"]) == {"one"}
    run_study(journal, datasets, {"custom": interrupt_fifth_call})
    assert len(calls) == 7

    uninterrupted = Journal(tmp_path / "other.sqlite", SMALL_PROTOCOL)
    run_study(uninterrupted, datasets, {"custom": predict_marginal})
    pd.testing.assert_frame_equal(
        journal.read_records(datasets), uninterrupted.read_records(datasets)
    )


@pytest.mark.slow
def test_parallel_and_serial_results_are_equal(journal, tmp_path):
    datasets, setups = [make_dataset("one")], {"kNN": PUBLISHED["kNN"]}
    parallel = Journal(tmp_path / "other.sqlite", SMALL_PROTOCOL)
    run_study(journal, datasets, setups)
    run_study(parallel, datasets, setups, n_jobs=2)
    pd.testing.assert_frame_equal(journal.read_records(datasets), parallel.read_records(datasets))


def test_the_journal_never_mixes_settings_or_data(journal):
    datasets = [make_dataset("one")]
    run_study(journal, datasets, {"retained": predict_marginal, "deleted": predict_marginal})
    assert Journal(journal.path, SMALL_PROTOCOL.as_experiment_2()).read_records(datasets).empty
    assert journal.read_records([make_dataset("one", noise=2)]).empty
    journal.delete_records(datasets, ["deleted"])
    assert set(journal.read_records(datasets)["setup"]) == {"retained"}


@pytest.mark.slow
def test_undercovering_setups_are_rerun_with_new_seeds(journal):
    datasets = [make_dataset("one")]
    first_seeds = {make_fold(datasets[0], SMALL_PROTOCOL, 0, number)[0].seed for number in range(3)}
    setups = {
        "valid": predict_marginal,
        "narrow": functools.partial(predict_marginal, shrink=0.05),
        "unlucky": lambda fold: predict_marginal(fold, 0.05 * (fold.seed in first_seeds)),
    }
    run_study(journal, datasets, setups)
    before = Results(journal.read_records(datasets), 3, 1)
    assert set(before.find_undercoverage(list(setups))["status"]) == {"not rerun"}
    rerun_undercovering_setups(journal, datasets, setups, repeat_count=1, n_jobs=1)
    after = Results(journal.read_records(datasets), 3, 1)
    statuses = after.find_undercoverage(list(setups))["status"].xs(("one", 0.95), level=[0, 2])
    assert statuses.to_dict() == {"narrow": "fails", "unlucky": "passes"}
    assert set(after.runs.query("setup == 'narrow'")["repeat"]) == {0, *RERUN_REPEATS}
    pd.testing.assert_frame_equal(before.medians, after.medians)


def make_records(*rows):
    frame = pd.DataFrame(rows, columns=["setup", "repeat", "fold", "rows", "interval_score"])
    others = dict.fromkeys(["error_rate", "mean_width", "squared_error", "correlation"], 0.0)
    return frame.assign(dataset="one", confidence=0.95, **others)


def test_folds_are_weighted_by_rows_and_repeats_give_their_median():
    scores = [(1, 5), (0, 4), (90, 90)]
    rows = [("a", r, f, 3 - 2 * f, pair[f]) for r, pair in enumerate(scores) for f in (0, 1)]
    assert Results(make_records(*rows), 2, 3).get_table("interval_score", ["a"]).at["one", "a"] == 2


def test_score_ratios_use_only_common_folds():
    results = Results(make_records(("a", 0, 0, 5, 1), ("a", 0, 1, 5, 9), ("b", 0, 0, 5, 2)), 2, 1)
    assert results.compute_score_ratios("a", ["b"]).loc["one", "b"].tolist() == [0.5, 1]
    assert results.filter_finished(["a", "b"]) == ["a"]


def test_ranks_and_friedman_match_a_worked_example():
    table = pd.DataFrame([[1, 2, 3], [1, 2, 3], [1, 3, 2], [4, 5, 6]], columns=list("abc"))
    assert ranking.compute_mean_ranks(table).tolist() == [1, 2.25, 2.75]
    # The statistic is 4 (1 + 0.25² + 0.75²) = 6.5, on two degrees of freedom.
    assert ranking.compute_friedman_p_value(table) == pytest.approx(np.exp(-6.5 / 2))
    # The gap of 1.75 is z = 2.475 or p = 0.01333, and all three pairs could be equal.
    adjusted = ranking.compute_pairwise_p_values(ranking.compute_mean_ranks(table), 4)
    assert adjusted["a", "c"] == pytest.approx(3 * 0.01333, rel=1e-3)
    assert ranking.find_equivalent_groups(ranking.compute_mean_ranks(table), adjusted) == [
        ["a", "b"],
        ["b", "c"],
    ]


@pytest.mark.parametrize("setup_count", [2, 3, 4, 5])
def test_bergmann_hommel_matches_an_enumeration_of_all_sets_of_pairs(setup_count):
    pairs = [frozenset(pair) for pair in itertools.combinations(range(setup_count), 2)]
    null_sets = [
        [pairs.index(pair) for pair in null_set]
        for size in range(1, len(pairs) + 1)
        for null_set in itertools.combinations(pairs, size)
        if all(a ^ b in null_set for a, b in itertools.combinations(null_set, 2) if a & b)
    ]
    for p in np.random.default_rng(setup_count).random((20, len(pairs))) ** 4:
        adjusted = ranking.adjust_bergmann_hommel(p, setup_count)
        for alpha in (0.01, 0.05, 0.3):
            accepted = [
                i
                for null_set in null_sets
                if p[null_set].min() > alpha / len(null_set)
                for i in null_set
            ]
            np.testing.assert_array_equal(adjusted > alpha, p >= min(p[accepted], default=2))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve one data set in the published layout, which has the target first."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    served_directory, dataset = tmp_path / "served", make_dataset("one", row_count=10)
    served_directory.mkdir()
    write_csv(served_directory / "one.txt", dataset.y, dataset.X)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served_directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        source = f"http://127.0.0.1:{http_server.server_port}"
        hashes = {"one": data.hash_dataset(dataset)}
        fetch = functools.partial(
            data.download_datasets, tmp_path / "downloads", source=source, hashes=hashes
        )
        yield fetch, served_directory / "one.txt", dataset
        http_server.shutdown()


def test_download_is_cached_and_verified_on_every_load(server, tmp_path):
    fetch, served_path, dataset = server
    np.testing.assert_equal(fetch(), [dataset])
    served_path.unlink()
    np.testing.assert_equal(fetch(), [dataset])
    write_csv(tmp_path / "downloads/one.txt", dataset.y + 1, dataset.X)
    with pytest.raises(ValueError, match="hash of one"):
        fetch()


def test_corrupt_or_missing_download_raises_and_can_be_retried(server):
    fetch, served_path, dataset = server
    write_csv(served_path, dataset.y[:-1], dataset.X[:-1])
    with pytest.raises(ValueError, match="hash of one"):
        fetch()
    served_path.unlink()
    with pytest.raises(ValueError, match=r"Cannot download .*404"):
        fetch()
    write_csv(served_path, dataset.y, dataset.X)
    np.testing.assert_equal(fetch(), [dataset])
