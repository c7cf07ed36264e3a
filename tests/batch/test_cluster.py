"""Batch prediction on a Dask cluster of two worker processes, bound to 127.0.0.1."""

import os
import signal
import socket
import subprocess
import sys
import time

import dask
import distributed
import numpy as np
import pandas as pd
import psutil
import pytest
from typer.testing import CliRunner

import jaxcp
from jaxcp.batch import cluster, predict_file
from jaxcp.cli.app import app
from tests.support.storage_fixtures import ROWS, VERSION_1_DIRECTORY

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Column 'colour' has values")]

MODEL_PATH, PART_COUNT = VERSION_1_DIRECTORY / "knn.jaxcp", 12


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as local_cluster,
        distributed.Client(local_cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rows")
    rows = ROWS.sample(60 * PART_COUNT, replace=True, random_state=0, ignore_index=True)
    rows = rows.assign(size=np.random.default_rng(0).random(len(rows)), id=rows.index)
    for part_index in range(PART_COUNT):
        rows[60 * part_index : 60 * (part_index + 1)].to_parquet(
            directory / f"part.{part_index}.parquet"
        )
    return directory


@pytest.fixture(scope="module")
def local_result(source, tmp_path_factory):
    output = tmp_path_factory.mktemp("local") / "out.parquet"
    predict_file(jaxcp.load(MODEL_PATH), source, output, keep=["id"])
    assert pd.read_parquet(output)["id"].tolist() == list(range(60 * PART_COUNT))
    return output.read_bytes()


def test_cluster_listens_only_on_loopback(client):
    processes = map(psutil.Process, [os.getpid(), *client.run(os.getpid).values()])
    connections = [
        connection for process in processes for connection in process.net_connections("tcp")
    ]
    assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {
        "127.0.0.1"
    }


def test_cli_output_matches_local_output_and_pickles_model_once(
    client, source, local_result, tmp_path, monkeypatch
):
    pickled = []

    def record_pickling(scorer):
        pickled.append(scorer)
        return vars(scorer)

    monkeypatch.setattr(cluster.TableScorer, "__getstate__", record_pickling, raising=False)
    arguments = [
        "predict",
        MODEL_PATH,
        source,
        "--output",
        tmp_path / "out.parquet",
        "--keep",
        "id",
    ]
    arguments += ["--scheduler", client.scheduler.address]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.stderr.count("'colour' has values") == 1
    assert (tmp_path / "out.parquet").read_bytes() == local_result
    assert len(pickled) == 1
    assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    plugins = client.run(lambda dask_worker: list(dask_worker.plugins))
    assert not [name for names in plugins.values() for name in names if "jaxcp" in name]


@pytest.mark.parametrize(
    ("name", "options"), [("knn", {"quantiles": [0.1, 0.9]}), ("lac", {"probabilities": True})]
)
def test_quantiles_and_probabilities_match_local_output(name, options, client, source, tmp_path):
    model = jaxcp.load(VERSION_1_DIRECTORY / f"{name}.jaxcp")
    predict_file(model, source, tmp_path / "local.csv", **options)
    predict_file(model, source, tmp_path / "cluster.csv", scheduler=client, **options)
    assert (tmp_path / "cluster.csv").read_text() == (tmp_path / "local.csv").read_text()


def test_sigterm_unregisters_worker_plugin(client, source, tmp_path):
    def list_jaxcp_plugins():
        plugins = client.run_on_scheduler(
            lambda dask_scheduler: list(dask_scheduler.worker_plugins)
        )
        return [name for name in plugins if "jaxcp" in name]

    (tmp_path / "in").mkdir()
    for index in range(100):
        (tmp_path / "in" / str(index)).symlink_to(source)
    command = [sys.executable, "-m", "jaxcp", "predict", MODEL_PATH, tmp_path / "in"]
    command += ["--output", tmp_path / "out.csv", "--scheduler", client.scheduler.address]
    with subprocess.Popen(command) as process:
        while not list_jaxcp_plugins() and process.poll() is None:
            time.sleep(0.1)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not list_jaxcp_plugins() and os.listdir(tmp_path) == ["in"]


def test_worker_error_propagates_and_leaves_no_output_file(client, tmp_path):
    ROWS.assign(size="large").to_parquet(tmp_path / "in.parquet")
    with pytest.raises(ValueError, match="'large' in column 'size'"):
        predict_file(
            jaxcp.load(MODEL_PATH), tmp_path / "in.parquet", tmp_path / "out.csv", scheduler=client
        )
    assert os.listdir(tmp_path) == ["in.parquet"]


def test_unreachable_scheduler_raises_connection_error(source, tmp_path):
    with (
        socket.socket() as unconnected_socket,
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
    ):
        unconnected_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unconnected_socket.getsockname()[1]}"
        with pytest.raises(ConnectionError, match="Cannot connect to a Dask scheduler"):
            predict_file(jaxcp.load(MODEL_PATH), source, tmp_path / "out.csv", scheduler=address)
    assert not os.listdir(tmp_path)


def test_killed_worker_does_not_change_output(client, source, local_result, tmp_path, monkeypatch):
    pids, collect_result, collected = client.run(os.getpid), cluster._collect_result, []

    def kill_worker_of_third_shard(future):
        collected.append(future)
        if len(collected) == 3:
            future.exception()  # blocks until the task finishes
            os.kill(pids[client.who_has([future])[future.key][0]], signal.SIGKILL)
        return collect_result(future)

    monkeypatch.setattr(cluster, "_collect_result", kill_worker_of_third_shard)
    predict_file(
        jaxcp.load(MODEL_PATH), source, tmp_path / "out.parquet", keep=["id"], scheduler=client
    )
    assert (tmp_path / "out.parquet").read_bytes() == local_result
    client.wait_for_workers(2)
    assert len(set(client.run(os.getpid).values()) & set(pids.values())) == 1
