"""The files in deploy/ agree with the command. No container engine, systemd or cluster runs them here."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from abreast.cli.main import main

from support.processes import run

DEPLOY = Path(__file__).parents[2] / "deploy"


def docker(instruction):
    return json.loads(re.search(rf"^{instruction} (\[.*\])$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1])


@pytest.fixture
def settings_of(monkeypatch):
    def start(command):
        served = []
        monkeypatch.setattr("abreast.server.run.serve", served.extend)
        assert Path(command[0]).name == "abreast" and main(command[1:]) == 0
        return served[0].config

    return start


def test_the_image_listens_on_the_port_that_it_exposes_and_checks(settings_of, server, monkeypatch):
    config = settings_of(docker("ENTRYPOINT") + docker("CMD"))
    assert config.host == "0.0.0.0" and f"EXPOSE {config.port}\n" in (DEPLOY / "Dockerfile").read_text()
    check = [sys.executable, *(it.replace(str(config.port), str(server.port)) for it in docker(" +CMD")[1:])]
    assert str(server.port) in check[-1] and run(check).returncode == 0
    monkeypatch.setattr(server.llm._engine.executor, "fault", "It has failed.")
    assert run(check).returncode == 1


def test_systemd_waits_for_the_drain(settings_of):
    unit = dict(re.findall(r"^(\w+)=(.*)", (DEPLOY / "abreast.service").read_text(), re.MULTILINE))
    assert settings_of(shlex.split(unit["ExecStart"])).drain_seconds < int(unit["TimeoutStopSec"])


def test_the_pod_has_its_keys_its_probes_and_the_time_to_drain(settings_of, server, monkeypatch):
    _, deployment, _ = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    monkeypatch.setenv(container["env"][0]["name"], "first,second")
    config = settings_of(docker("ENTRYPOINT") + container["args"])
    assert {"first", "second"} <= set(config.api_key) and config.port == container["ports"][0]["containerPort"]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pause + config.drain_seconds < pod["terminationGracePeriodSeconds"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server.call(container[probe]["httpGet"]["path"]).status == 200
