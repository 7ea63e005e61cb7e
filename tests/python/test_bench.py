"""The benchmark judges fairly: a wrong answer is a failure, and a target is met only if it is."""

import json
import subprocess
import sys

import pytest
import torch

from bench import report, targets
from bench.results import ColdStart, Measurement, Peak, Race, Results
from bench.trial import checked_error
from bench.workloads import WORKLOADS

PASSING = {"eager": 4.0, "inductor": 3.0, "ort": 2.6, "ort_fused": 2.5, "live": 2.1, "frozen": 2.0}
VERDICTS = ["not slower", "mean", "live near frozen", "beats eager", "beats inductor", "cold start"]


def results(**changes):
    """Nine workloads that take 1 s at the peak, and whose times are PASSING's but for `changes`."""
    races = []
    for name, workload in WORKLOADS.items():
        times = PASSING | changes.get("every", {}) | changes.get(name, {})
        peers = {
            peer: Measurement(rounds=[seconds]) if seconds else Measurement(failure="it crashed")
            for peer, seconds in times.items()
        }
        races.append(Race(name, workload.title, workload.rows, 100, peers))
    start = ColdStart("BERT", "live", first_seconds=changes.get("first", 0.49), eager_seconds=0.2)
    return Results("a CPU", 2, {}, list(PASSING), Peak(100, "AVX2"), races, [start])


@pytest.mark.parametrize(
    ("changes", "exceptions"),
    [
        ({}, {}),
        ({"mlp": {"ort": 1.9}}, {"not slower": False}),
        ({"every": {"ort_fused": 2.3}}, {"mean": False}),
        ({"every": {"ort": 1.0, "frozen": 1.1, "live": 1.1}}, {}),  # over 85% of the peak
        ({"bert": {"live": 2.4}}, {"live near frozen": False}),
        ({"minilm": {"live": 2.6}, "resnet50": {"live": 2.9}}, {}),
        ({"minilm": {"live": 2.8}}, {"live near frozen": False}),
        ({"mlp": {"inductor": 2.0}}, {"beats inductor": False}),
        ({"mlp": {"live": None}}, {"beats eager": False, "beats inductor": False}),
        ({"vit": {"ort_fused": None}}, {}),
        ({"vit": {"ort": None, "ort_fused": None}}, {"not slower": None, "mean": None}),
        ({"first": 0.51}, {"cold start": False}),
    ],
)
def test_each_target_is_met_missed_or_unknown_as_the_times_say(changes, exceptions):
    verdicts = [verdict.met for verdict in targets.judge(results(**changes))]
    assert dict(zip(VERDICTS, verdicts, strict=True)) == dict.fromkeys(VERDICTS, True) | exceptions


def test_a_ratio_is_taken_within_each_round():
    peers = {"ort": Measurement(rounds=[2, 2, 6]), "live": Measurement(rounds=[1, 3, 3])}
    assert Race("mlp", "MLP", None, 1, peers).speedup("live", "ort") == 2


def test_report_gives_the_cause_of_a_failure():
    text = report.markdown(results(vit={"inductor": None}), brief=False)
    assert "- ViT-B/16, Inductor: it crashed" in text


@pytest.mark.parametrize("wrong", [[10.0, 1.002], [10.0, float("nan")], [[10.0, 1.0]]])
def test_output_unlike_eagers_is_refused(wrong):
    with pytest.raises(ValueError, match="eager's"):
        checked_error(torch.tensor(wrong), torch.tensor([10.0, 1.0]))


def test_benchmark_runs_a_workload_from_the_command_line(tmp_path, pytestconfig):
    output = tmp_path / "results.json"
    options = ["mlp", "--peers", "eager", "live", "frozen", "--rounds", "2", "--profile"]
    command = [sys.executable, "-m", "bench", *options, "--cache", tmp_path, "--json", output]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
    (race,) = json.loads(output.read_text())["races"]
    assert race["flops"] == 2 * (64 * 128 + 128 * 128 + 128 * 10)
    outcomes = {
        name: (peer["failure"], len(peer["rounds"])) for name, peer in race["peers"].items()
    }
    assert outcomes == dict.fromkeys(["eager", "live", "frozen"], (None, 2))
    assert race["peers"]["live"]["profile"]
