"""deploy/kubernetes against Kubernetes' schemas, and against what the programs in it accept and report."""

import json
import re

import kubernetes_validate
import pytest
import yaml
from support.replay import replay
from support.server import ROOT, run
from vllm_router.launch_router import parse_router_args

FOLDER = ROOT / "deploy" / "kubernetes"


def objects(file):
    return list(yaml.safe_load_all((FOLDER / file).read_text()))


def pod(file):
    (deployment,) = (entry for entry in objects(file) if entry["kind"] == "Deployment")
    return deployment["spec"]["template"]


@pytest.mark.parametrize("file", objects("kustomization.yaml")[0]["resources"])
def test_the_built_in_kinds_are_valid(file):
    for entry in objects(file):
        assert kubernetes_validate.validate(entry, "1.30", strict=True)


def test_a_replica_has_time_to_drain():
    spec = pod("replicas.yaml")["spec"]
    (container,) = spec["containers"]
    settings = json.loads(run("serve", *container["args"], "--dry-run", check=True).stdout)
    assert settings["notes"] == [] and settings["port"] == container["ports"][0]["containerPort"]
    sleep = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert sleep + settings["shutdown_timeout"] < spec["terminationGracePeriodSeconds"]


def test_the_router_and_the_pool_find_the_replicas():
    replicas = pod("replicas.yaml")
    labels, port = (
        replicas["metadata"]["labels"],
        replicas["spec"]["containers"][0]["ports"][0]["containerPort"],
    )
    (container,) = pod("router.yaml")["spec"]["containers"]
    router = parse_router_args(container["args"])
    assert (router.selector, router.service_discovery_port) == (labels, port)
    assert router.port == container["ports"][0]["containerPort"]
    pool = objects("gateway.yaml")[0]["spec"]
    assert (pool["selector"]["matchLabels"], pool["targetPorts"]) == (labels, [{"number": port}])


def test_the_probes_and_the_scaler_ask_for_what_exists():
    (container,) = pod("replicas.yaml")["spec"]["containers"]
    names = re.findall(r"vllm:\w+", (FOLDER / "autoscaling.yaml").read_text())
    with replay(["Hello."]) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
        assert names and all(server.metric(name) == 0 for name in names)
