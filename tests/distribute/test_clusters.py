"""Real processes on loopback, against one device. cluster_tasks.py has what they run."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
import recommender
from helpers import ROOT, TESTS, assert_same_bits
from local_cluster import isolating_command

import keras_optx as ox

pytestmark = [pytest.mark.only("tensorflow"), pytest.mark.exhaustive]  # Starting a cluster takes most of a minute.


def _run(scenario, folder):
    """Returns a function that gives what each task reported under a name."""
    path = os.pathsep.join(map(str, (ROOT, TESTS, ROOT / "examples")))
    command = [*isolating_command(), sys.executable, TESTS / "distribute" / "cluster_tasks.py", scenario, folder]
    with open(folder / "output", "w") as output:
        environment = {**os.environ, "PYTHONPATH": path}
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        assert process.wait(400) == 0, (folder / "output").read_text()[-5000:]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return lambda name: [pickle.loads(path.read_bytes()) for path in sorted(folder.glob(f"{name}-?.pickle"))]


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    return _run("workers", tmp_path_factory.mktemp("workers"))


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    return _run("parameter_servers", tmp_path_factory.mktemp("servers"))


def _arrays(outcome):
    slots = [slot for variable in outcome["state"]["variables"] for slot in variable["slots"].values()]
    return [*outcome["weights"], *slots]


def _assert_matches(outcome, model):
    expected = {"weights": recommender.weights(model), "state": model.optimizer.state_dict()}
    for actual, wanted in zip(_arrays(outcome), _arrays(expected), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-5)
    assert outcome["state"]["iterations"] == expected["state"]["iterations"]
    assert outcome["state"]["stats"] == pytest.approx(expected["state"]["stats"], rel=1e-4)
    assert [v["counts"] for v in outcome["state"]["variables"]] == [v["counts"] for v in expected["state"]["variables"]]


def test_clips_accumulation_and_loss_scaling_on_two_workers(workers):
    assert (
        workers("numbers")
        == [pytest.approx({"global_clipnorm": -1, "accumulated": -6, "skipped": -3, "scaled": -3})] * 2
    )


def test_fit_on_two_workers_matches_one_device(workers):
    model = recommender.model()
    history = recommender.fit(model, validation_data=(recommender.IDS, recommender.TARGETS)).history
    first, second = workers("all-reduce")
    _assert_matches(first, model)
    assert first["lowering"] == "native-cpu"
    assert_same_bits(_arrays(first), _arrays(second))
    for name, values in history.items():
        np.testing.assert_allclose(first["history"][name], values, rtol=1e-4)
    np.testing.assert_allclose(first["predictions"], model(recommender.IDS), atol=1e-4)

    for outcome in workers("hybrid"):
        _assert_matches(outcome, model)
    hybrid, *others = workers("hybrid") + workers("hybrid-loaded")
    assert len(others) == 3
    for other in others:
        assert_same_bits(_arrays(other), _arrays(hybrid))


def test_a_broadcast_crosses_workers(workers):
    first, second = workers("broadcast")
    assert_same_bits(first, workers("all-reduce")[0]["weights"])
    assert_same_bits(second, first)


def test_what_would_hang_or_diverge_on_several_workers_is_refused(workers):
    assert ["around a `MultiOptimizer`" in error for error in workers("stock-scaling")] == [True, True]
    assert ["not of the current strategy" in error for error in workers("unmirrored")] == [True, True]
    assert ["Use `RemoteEmbedding`" in error for error in workers("sharded")] == [True, True]


def test_a_hybrid_run_names_the_task_that_died_and_resumes(tmp_path):
    reports = _run("hybrid_crashes", tmp_path)
    (codes,) = reports("codes")
    assert codes["worker-killed"][1] == -signal.SIGKILL
    assert all(code not in (0, None) for code in codes["worker-killed"] + codes["server-killed"])
    assert "/job:worker/replica:0/task:1" in (tmp_path / "worker-killed-0.log").read_text()
    assert "Table server 1, at 127.0.0.1" in (tmp_path / "server-killed-1.log").read_text()
    model = recommender.model()
    recommender.fit(model, 3)
    assert [outcome["steps"] for outcome in reports("resumed")] == [4, 4]
    _assert_matches(reports("resumed")[0], model)


def test_parameter_servers_match_one_device_and_resume(servers):
    model = recommender.model(ox.distribute.ShardedEmbedding, recommender.optimizer(), shards=2)
    recommender.fit(model)
    (outcome,), (resumed,) = servers("in-turn"), servers("resumed")
    _assert_matches(outcome, model)
    assert outcome["lowering"] == "native-cpu"
    assert len(set(outcome["devices"][:2])) == 2
    assert set(outcome["passes"]) == set(outcome["devices"])
    _assert_matches(resumed, model)


def test_no_count_is_lost_between_workers(servers):
    (outcome,) = servers("at-once")
    assert outcome["state"]["iterations"] == 68
    for counts in (variable["counts"] for variable in outcome["state"]["variables"]):
        assert {count for name, count in counts.items() if "non_finite" not in name} == {68}


def test_the_coordinator_outlives_a_worker_and_names_a_dead_server(servers):
    (outcome,) = servers("worker-killed")
    assert outcome["state"]["iterations"] in (108, 109)  # The step that was cut short may have counted.
    assert all(np.isfinite(array).all() for array in _arrays(outcome))
    assert "/job:ps/replica:0/task:1" in servers("server-killed")[0]


def test_the_chief_names_a_task_without_our_ops(servers):
    assert "NativeUnavailableError" in servers("no-ops")[0]
    (resumed,) = servers("resumed")
    for message in (servers("no-ops")[0], "".join(resumed["warnings"])):
        assert "do not run on /job:ps/task:1. " in message
    assert resumed["lowering"] == "xla"


def test_accumulation_is_refused_on_parameter_servers(servers):
    assert "cannot be accumulated" in servers("accumulation")[0]
