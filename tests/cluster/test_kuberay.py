import subprocess
from importlib.metadata import version

import pytest
from ruamel.yaml import YAML

from cluster import kuberay
from cluster.kuberay import WorkerGroupConfig, create_manifest
from orchestrator.cli.main import main


def generate_spec(capsys, *options):
    assert main(["cluster", "kuberay", *options]) == 0
    return YAML(typ="safe").load(capsys.readouterr().out)["spec"]


def get_containers(spec):
    groups = spec["headGroupSpec"], *spec["workerGroupSpecs"]
    return [group["template"]["spec"]["containers"][0] for group in groups]


def create_containers(torch_version, gpu_count):
    versions = {"python": "3.12.1", "ray": "2.61.0", "torch": torch_version}
    manifest = create_manifest("name", None, versions, WorkerGroupConfig(1, 1, gpu_count, 1))
    return get_containers(manifest["spec"])


def test_default_pods_get_the_local_versions_and_a_token(capsys):
    spec = generate_spec(capsys, "--nodes", "8", "--gpus-per-node", "2")
    head, worker = get_containers(spec)
    assert spec["authOptions"] == {"mode": "token"} and spec["rayVersion"] == version("ray")
    assert spec["enableInTreeAutoscaling"] and spec["workerGroupSpecs"][0]["maxReplicas"] == 8
    assert worker["image"] == f"{head['image']}-gpu" and f":{version('ray')}-py3" in head["image"]
    for package in ("numpy", "torch-geometric"):
        assert f" {package}=={version(package)} " in worker["args"][0]
    assert worker["resources"]["limits"] == {"cpu": 8, "memory": "32Gi", "nvidia.com/gpu": 2}
    assert "nvidia.com/gpu" not in head["resources"]["limits"]


def test_custom_image_stays_text_and_installs_nothing(capsys):
    image = "lab/image: {a} #1\nb: c"
    for container in get_containers(generate_spec(capsys, "--image", image)):
        assert container["image"] == image and not {"args", "startupProbe"} & container.keys()


@pytest.mark.parametrize(
    ("torch_version", "gpu_count", "expected_index"),
    [("2.11.0", 0, "cpu"), ("2.11.0+cu126", 1, "cu126"), ("2.11.0+cpu", 1, None)],
)
def test_only_gpu_pods_install_a_cuda_build(torch_version, gpu_count, expected_index):
    head, worker = (pod["args"][0] for pod in create_containers(torch_version, gpu_count))
    assert "/whl/cpu torch==2.11.0 && pip" in head
    if expected_index:
        assert f"/whl/{expected_index} torch==2.11.0 && pip" in worker
    else:
        assert "--index-url" not in worker and "torch==2.11.0 " in worker


@pytest.mark.parametrize("failing_call", [0, 1, 2])
def test_ray_starts_and_the_probe_passes_only_after_pip(tmp_path, monkeypatch, failing_call):
    monkeypatch.setattr(kuberay, "_INSTALLED_MARKER", str(tmp_path / "installed"))
    container, _ = create_containers("2.11.0", 0)
    fakes = f"pip() {{ ((++calls != {failing_call})); }}; ray() {{ echo started; }}"
    # KubeRay joins the container's arguments and its command in this way.
    script = f"{fakes}; {container['args'][0]} && ulimit -n 256; ray start"
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    probe = subprocess.run(container["startupProbe"]["exec"]["command"])
    expected = (1, "", 1) if failing_call else (0, "started\n", 0)
    assert (result.returncode, result.stdout, probe.returncode) == expected
