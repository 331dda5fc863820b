"""The manifests in deploy/, before a real API server and its controllers."""

import asyncio
import contextlib
import json
import re
import shutil

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from duplex import DuplexSession
from tests.support.carrier import TOKEN, Carrier
from tests.support.cli import ROOT, duplex, served
from tests.support.conversation import until
from tests.support.kubernetes import control_plane
from tests.support.server import eventually

pytestmark = pytest.mark.slow

DEPLOY = ROOT / "deploy"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=baseline")
        cluster.kubectl("apply", "--kustomize", DEPLOY, "--validate=strict", "--warnings-as-errors")
        cluster.start_controllers()
        yield cluster


def workers(cluster):
    return {pod["metadata"]["name"]: pod for pod in cluster.get("pods", "--selector=app=duplex-worker")["items"]}


def test_a_misspelt_field_would_be_refused(cluster, tmp_path):
    file = shutil.copytree(DEPLOY, tmp_path / "deploy") / "workers.yaml"
    file.write_text(file.read_text().replace("livenessProbe", "livelinessProbe"))
    result = cluster.run("apply", "--kustomize", file.parent, "--validate=strict", "--dry-run=server")
    assert result.returncode and "livelinessProbe" in result.stderr


def test_a_pod_asks_for_what_was_meant_and_keeps_its_models(cluster):
    spec = next(iter(cluster.wait_for(lambda: workers(cluster)).values()))["spec"]
    (container,) = spec["containers"]
    assert container["resources"]["requests"] == {"cpu": "4", "memory": "24Gi", "nvidia.com/gpu": "1"}
    cache = re.search(r"HF_HOME=(\S+)", (DEPLOY / "Dockerfile").read_text())[1]
    (mount,) = [each["name"] for each in container["volumeMounts"] if each["mountPath"] == cache]
    (claim,) = [each["persistentVolumeClaim"]["claimName"] for each in spec["volumes"] if each["name"] == mount]
    assert cluster.get("pvc", claim)["spec"]["accessModes"] == ["ReadWriteMany"]


def with_components(folder, *names):
    file = shutil.copytree(DEPLOY, folder / "deploy") / "kustomization.yaml"
    file.write_text(file.read_text().replace("components: []", f"components: [{', '.join(names)}]"))
    return file.parent


def accepted(cluster, folder):
    """The objects as the API server would store them, by kind and name."""
    flags = "--validate=strict", "--dry-run=server", "--output=json"
    items = json.loads(cluster.kubectl("apply", "--kustomize", folder, *flags))["items"]
    return {(each["kind"], each["metadata"]["name"]): each for each in items}


def variables(spec, **secret):
    def value(each):
        return each["value"] if "value" in each else secret[each["valueFrom"]["secretKeyRef"]["key"]]

    return {each["name"]: value(each) for each in spec["containers"][0]["env"]}


def test_a_pod_that_cannot_use_its_gpu_stops_and_says_why(cluster):
    spec = next(iter(cluster.wait_for(lambda: workers(cluster)).values()))["spec"]
    result = duplex("serve", "--port=0", **variables(spec), CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE=1)
    assert result.returncode == 1 and "finds no GPU" in result.stderr and "Traceback" not in result.stderr


async def test_a_worker_with_the_phone_and_agent_components_takes_a_call(cluster, tmp_path):
    folder = with_components(tmp_path, "phone", "agent")
    (ingress := folder / "phone/ingress.yaml").write_text(ingress.read_text().replace("voice.example", "mine.example"))
    objects = accepted(cluster, folder)
    spec, ingress = objects["Deployment", "duplex-worker"]["spec"]["template"]["spec"], objects["Ingress", "duplex"]
    assert ingress["spec"]["tls"][0]["hosts"] == [ingress["spec"]["rules"][0]["host"]] == ["mine.example.com"]

    # What the kubelet would mount, under a folder that stands for the container's root.
    (volume,) = [each for each in spec["volumes"] if "configMap" in each]
    (mount,) = [each["mountPath"] for each in spec["containers"][0]["volumeMounts"] if each["name"] == volume["name"]]
    (mounted := tmp_path / mount[1:]).mkdir()
    for name, text in objects["ConfigMap", volume["configMap"]["name"]]["data"].items():
        (mounted / name).write_text(text)
    environment = variables(spec, DUPLEX_TWILIO_AUTH_TOKEN=TOKEN) | {"DUPLEX_API_KEY": "key"}
    environment["DUPLEX_AGENT"] = f"{tmp_path}{environment['DUPLEX_AGENT']}"

    with served("--detector=energy", "--device=cpu", **environment) as worker:
        async with Carrier(worker.http, public_url="https://mine.example.com") as phone:
            await eventually(lambda: phone.heard)
        async with DuplexSession.connect(worker.url, api_key="key") as session:
            assert (await session.reply()).text == "How can I help?"


def test_the_webrtc_component_gives_a_worker_its_nodes_network(cluster, tmp_path):
    objects = accepted(cluster, with_components(tmp_path, "phone", "agent", "webrtc"))
    spec = objects["Deployment", "duplex-worker"]["spec"]["template"]["spec"]
    assert spec["hostNetwork"] and "DUPLEX_ICE_SERVER" in [each["name"] for each in spec["containers"][0]["env"]]


def run_pods(cluster):
    """What a scheduler and a kubelet would report. Nothing connects to the addresses, which are for documentation."""
    for number, (name, pod) in enumerate(workers(cluster).items(), 1):
        if "nodeName" not in pod["spec"]:
            binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": "node"}}
            cluster.kubectl("create", "--filename=-", body=binding)
            ready = [{"type": "Ready", "status": "True"}]
            status = {"phase": "Running", "podIP": f"192.0.2.{number}", "conditions": ready}
            cluster.patch("pod", name, "--subresource=status", status=status)


async def test_the_autoscaler_follows_a_real_workers_metric_and_lets_calls_finish_when_it_shrinks(cluster):
    def measured(name):
        """Every pod is as full as the one real worker."""
        families = text_string_to_metric_families(httpx.get(f"{worker.http}/metrics").text)
        (value,) = [family.samples[0].value for family in families if family.name == name]
        return dict.fromkeys(first, value)

    def leaving():
        return [pod for pod in workers(cluster).values() if "deletionTimestamp" in pod["metadata"]]

    first = cluster.wait_for(lambda: len(found := workers(cluster)) == 2 and found)
    environment = variables(next(iter(first.values()))["spec"])
    cluster.kubectl("create", "--filename=-", body={"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}})
    run_pods(cluster)
    with served("--detector=energy", "--max-sessions=4", "--device=cpu", "--frontends=1", **environment) as worker:
        cluster.serve_metrics(measured)
        async with DuplexSession.connect(worker.url, mode="turn") as last:
            async with contextlib.AsyncExitStack() as others:
                for _ in range(3):
                    await others.enter_async_context(DuplexSession.connect(worker.url, mode="turn"))
                await asyncio.to_thread(cluster.wait_for, lambda: len(workers(cluster)) == 3)
                await asyncio.to_thread(run_pods, cluster)
            first = workers(cluster)
            no_wait = {"stabilizationWindowSeconds": 0, "policies": [{"type": "Pods", "value": 1, "periodSeconds": 1}]}
            cluster.patch("hpa", "duplex-worker", spec={"behavior": {"scaleDown": no_wait}})
            (pod,) = await asyncio.to_thread(cluster.wait_for, leaving)

            # The kubelet would send SIGTERM now, and SIGKILL after this long. Meanwhile the proxy must still find it.
            assert pod["metadata"]["deletionGracePeriodSeconds"] > float(environment["DUPLEX_GRACE_S"]) > 86_400

            def draining_endpoints():
                slices = cluster.get("endpointslices", "--selector=kubernetes.io/service-name=duplex-workers")["items"]
                endpoints = [endpoint for each in slices for endpoint in each["endpoints"] or ()]
                return [each["conditions"] for each in endpoints if each["conditions"]["terminating"]]

            assert [each["ready"] for each in await asyncio.to_thread(cluster.wait_for, draining_endpoints)] == [True]
            worker.process.terminate()
            await eventually(lambda: httpx.get(f"{worker.http}/ready").status_code == 503)
            await last.say("Still here.")
            assert (await until(last, "transcript"))[-1].text == "Still here."
        assert worker.process.wait(30) == 0
