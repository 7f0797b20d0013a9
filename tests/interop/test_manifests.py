"""The compose file and the Kubernetes manifests, read by their own tools. No container runs."""

import json
import os
import secrets
from pathlib import Path

import pytest

from pagewarden_gateway.command import gateway
from pagewarden_service.command import serve
from tests.interop.dockerfile import environment, instructions
from tests.interop.harness import (
    DOCKER,
    daemon,
    free_address,
    kubernetes_objects,
    read_yaml,
    run,
    succeeds,
)
from tests.support.certificates import write_certificates
from tests.support.programs import require
from tests.support.server import wait_until

IMAGE = environment(instructions("cpu"))
GRPC_PORT = int(IMAGE["PAGEWARDEN_LISTEN"].split(":")[1])
HTTP_PORT = int(IMAGE["PAGEWARDEN_GATEWAY_LISTEN"].split(":")[1])
METRICS_PORT = int(IMAGE["PAGEWARDEN_METRICS_LISTEN"].split(":")[1])
RECEIVER = read_yaml("collector/config.yaml")["receivers"]["otlp"]["protocols"]["grpc"]["endpoint"]
EXIT_SECONDS = 5  # what the server may take after the drain


@pytest.fixture(scope="module")
def services():
    flags = ["--file", DOCKER / "compose.yaml", "config", "--format=json"]
    return json.loads(run("docker-compose", *flags, env={"PATH": os.environ["PATH"]}))["services"]


@pytest.fixture
def kubectl(tmp_path):
    """The command for an API server on loopback, which has no node and no controller."""
    write_certificates(tmp_path)
    etcd, peer, api = f"http://{free_address()}", f"http://{free_address()}", free_address()
    token = secrets.token_hex()
    (tmp_path / "tokens.csv").write_text(f"{token},test,1,system:masters\n")
    (tmp_path / "kubeconfig").touch()
    command = [
        "kubectl",
        f"--kubeconfig={tmp_path}/kubeconfig",
        f"--cache-dir={tmp_path}/cache",
        f"--server=https://{api}",
        f"--certificate-authority={tmp_path}/ca.pem",
        f"--token={token}",
    ]
    with (
        daemon(
            "etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            cwd=tmp_path,
            says="ready to serve",
        ),
        daemon(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={api.split(':')[1]}",
            "--tls-cert-file=server.pem",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=test",
            "--service-account-key-file=server.pem",
            "--service-account-signing-key-file=server.key",
            cwd=tmp_path,
            says="Serving securely",
        ),
    ):
        wait_until(lambda: succeeds(require("kubectl"), *command[1:], "get", "--raw=/readyz"))
        yield command


def assert_suits_the_server(variables, grace_seconds):
    flags = {parameter.envvar for parameter in serve.params}
    assert {name for name in variables if name.startswith("PAGEWARDEN_")} <= flags
    assert variables["OTEL_EXPORTER_OTLP_ENDPOINT"] == f"http://{RECEIVER}"
    assert grace_seconds > float(variables["PAGEWARDEN_DRAIN_TIMEOUT"]) + EXIT_SECONDS


def test_compose_publishes_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert GRPC_PORT in {port["target"] for port in services["collector"]["ports"]}


def test_compose_mounts_files_that_exist(services):
    volumes = [volume for service in services.values() for volume in service.get("volumes", [])]
    sources = [Path(volume["source"]) for volume in volumes if volume["type"] == "bind"]
    assert DOCKER / "collector/config.yaml" in sources
    assert all(source.exists() for source in sources)


def test_compose_suits_the_server(services):
    server = services["pagewarden"]
    assert_suits_the_server(server["environment"], int(server["stop_grace_period"].rstrip("s")))
    [alias] = services["collector"]["networks"]["default"]["aliases"]
    [job] = read_yaml("prometheus/prometheus.yaml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"{alias}:{METRICS_PORT}"]}]


def assert_suits_the_gateway(arguments, variables):
    flags = {parameter.envvar: parameter for parameter in gateway.params}
    assert arguments == ["gateway"]
    assert {*variables, "PAGEWARDEN_GATEWAY_LISTEN"} <= flags.keys()
    assert flags["PAGEWARDEN_SERVER"].default == [f"127.0.0.1:{GRPC_PORT}"]


def test_compose_runs_the_gateway_beside_the_server_and_stops_it_later(services):
    server, sidecar = services["pagewarden"], services["gateway"]
    assert_suits_the_gateway(sidecar["command"], sidecar["environment"])
    assert sidecar["network_mode"] == server["network_mode"]
    assert "gateway" in server["depends_on"]
    assert f"http://127.0.0.1:{HTTP_PORT}/health" in sidecar["healthcheck"]["test"]
    assert HTTP_PORT in {port["target"] for port in services["collector"]["ports"]}


def test_the_pod_runs_the_gateway_as_a_sidecar_behind_a_service_of_ready_replicas():
    specs = {(o["kind"], o["metadata"]["name"]): o.get("spec") for o in kubernetes_objects()}
    template, service = (
        specs["Deployment", "pagewarden"]["template"],
        specs["Service", "pagewarden-http"],
    )
    [server], [_, sidecar] = template["spec"]["containers"], template["spec"]["initContainers"]
    assert_suits_the_gateway(sidecar["args"], [each["name"] for each in sidecar["env"]])
    assert (sidecar["image"], sidecar["restartPolicy"]) == (server["image"], "Always")
    assert sidecar["ports"] == [
        {"name": service["ports"][0]["targetPort"], "containerPort": HTTP_PORT}
    ]
    assert service["selector"] == template["metadata"]["labels"]
    assert not service.get("publishNotReadyAddresses")


def test_the_api_server_accepts_a_dry_run_under_the_restricted_pod_policy(kubectl):
    run(*kubectl, "create", "namespace", "trial")
    run(*kubectl, "label", "namespace", "trial", "pod-security.kubernetes.io/warn=restricted")
    flags = ["--namespace=trial", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    accepted = run(*kubectl, "apply", *flags, "--kustomize", DOCKER / "kubernetes")
    assert len(accepted.splitlines()) == len(kubernetes_objects())


def test_the_manifests_suit_the_server_and_each_other():
    objects = kubernetes_objects()
    maps = {o["metadata"]["name"]: o["data"] for o in objects if o["kind"] == "ConfigMap"}
    specs = {o["kind"]: o["spec"] for o in objects if o["metadata"]["name"] == "pagewarden"}
    pod = specs["Deployment"]["template"]["spec"]
    [server], [sidecar, _] = pod["containers"], pod["initContainers"]

    def variables(container):
        return maps[container["envFrom"][0]["configMapRef"]["name"]]

    assert_suits_the_server(variables(server), pod["terminationGracePeriodSeconds"])
    [config] = [maps[v["configMap"]["name"]] for v in pod["volumes"] if "configMap" in v]
    assert config == {"config.yaml": (DOCKER / "collector/config.yaml").read_text()}
    assert variables(sidecar).keys() == {"TRACES_ENDPOINT", "METRICS_ENDPOINT"}

    ports = {port["name"]: port["containerPort"] for port in server["ports"]}
    assert ports == {"grpc": GRPC_PORT, "metrics": METRICS_PORT}
    assert server["readinessProbe"]["httpGet"] == {"path": "/readyz", "port": "metrics"}
    assert server["livenessProbe"]["httpGet"] == {"path": "/livez", "port": "metrics"}

    labels = specs["Deployment"]["template"]["metadata"]["labels"]
    assert specs["Service"]["selector"] == labels
    assert specs["PodDisruptionBudget"]["selector"] == {"matchLabels": labels}
    assert specs["Service"]["clusterIP"] == "None"
