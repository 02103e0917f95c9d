import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import yaml

from support import MODEL, PROGRAM, TESTS, Server, program

ROOT = TESTS.parent
DEPLOY = ROOT / "deploy"


def output_of(*command, **variables):
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_scripts_workflows_and_manifests_pass_their_checkers():
    output_of(program("shellcheck"), "deploy/install.sh", "tests/run", "tests/arm", "tests/desktops", ".ci/run")
    output_of(program("actionlint"), *ROOT.glob(".github/workflows/*.yml"))
    manifests = sorted(DEPLOY.glob("kubernetes/*.yaml"))
    report = output_of(Path(sys.executable).with_name("kubernetes-validate"), "--strict", *manifests)
    assert report.count(" passed ") == 5 and "WARN" not in report


def test_the_containers_commands_run_and_listen_where_the_image_says():
    files = ["-f", "deploy/compose.yaml", "-f", "deploy/compose.cuda.yaml"]
    service = json.loads(output_of(program("docker-compose"), *files, "config", "--format=json"))["services"]["engine"]
    dockerfile = (ROOT / service["build"]["dockerfile"]).read_text()
    assert f"HF_HOME={service['volumes'][0]['target']} " in dockerfile
    assert f" AS {service['build']['args']['DEVICE']}\n" in dockerfile
    pod = yaml.safe_load((DEPLOY / "kubernetes/deployment.yaml").read_text())["spec"]["template"]["spec"]
    metric = yaml.safe_load((DEPLOY / "kubernetes/autoscaler.yaml").read_text())["spec"]["metrics"][0]["pods"]["metric"]
    variable = re.search(r"(\w+)=0\.0\.0\.0", dockerfile)[1]
    for command in [service["command"], pod["containers"][0]["args"]]:
        arguments = [MODEL if "/" in word else word.replace("8000", "0") for word in command]
        with Server(*arguments, **{variable: "localhost"}) as server:
            assert metric["name"] in server.send("/metrics").text
    failed = subprocess.run([PROGRAM, "serve", MODEL], env=os.environ | {variable: "not a host"}, capture_output=True)
    assert b"cannot listen on not a host" in failed.stderr


def release_builds():
    workflow = yaml.safe_load((ROOT / ".github/workflows/release.yml").read_text())
    return {build["name"]: build for build in workflow["jobs"]["build"]["strategy"]["matrix"]["include"]}


def test_the_desktops_are_checked_with_the_features_that_they_are_released_with():
    checked = dict(re.findall(r"^check \$(\w+) (\S+)$", (TESTS / "desktops").read_text(), re.MULTILINE))
    builds = release_builds()
    assert checked == {"macos": builds["macos-aarch64"]["features"], "windows": builds["windows-x86_64"]["features"]}


@pytest.mark.parametrize(
    ("system", "machine", "cuda", "gpu_features"),
    [
        ("Linux", "x86_64", "0", "nccl,wgpu"),
        ("Linux", "x86_64", "1", "nccl,wgpu"),
        ("Linux", "aarch64", "0", "wgpu"),
        ("Darwin", "arm64", "0", "metal"),
    ],
)
def test_the_installer_asks_for_a_released_build_with_the_platforms_gpus(system, machine, cuda, gpu_features, tmp_path):
    (uname := tmp_path / "uname").write_text(
        f'#!/bin/sh\nif [ "$1" = -s ]; then echo {system}; else echo {machine}; fi'
    )
    uname.chmod(0o755)
    (tmp_path / "SHA256SUMS").touch()
    variables = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "HANZO_ENGINE_RELEASE": str(tmp_path),
        "HANZO_ENGINE_BIN": str(tmp_path),
        "HANZO_ENGINE_CUDA": cuda,
    }
    failed = subprocess.run(["sh", DEPLOY / "install.sh"], env=variables, capture_output=True, text=True)
    wanted = re.search(r"cannot get hanzo-engine-(\S+)\.tar\.gz", failed.stderr)[1]
    assert release_builds()[wanted]["features"] == gpu_features


def test_git_for_windows_checks_out_the_chat_templates_unchanged(tmp_path):
    shutil.copy(ROOT / ".gitattributes", tmp_path)
    shutil.copy(ROOT / "hanzo-engine/crates/text/src/chat_template/builtin/chatml.jinja", tmp_path)
    for arguments in [["init"], ["add", "."], ["checkout-index", "--all", "--prefix=copy/"]]:
        output_of(program("git"), "-C", tmp_path, "-c", "core.autocrlf=true", *arguments)
    checked_out = (tmp_path / "copy/chatml.jinja").read_bytes()
    assert b"\n" in checked_out and b"\r" not in checked_out


def test_every_crate_can_be_packaged(tmp_path):
    flags = ["--workspace", "--no-verify", "--allow-dirty", "--exclude-lockfile"]
    output_of(program("cargo"), "package", *flags, f"--target-dir={tmp_path}")
    # The library's inner crates, and then the library, the server and the Python module.
    assert len(list(tmp_path.glob("package/*.crate"))) == len(list(ROOT.glob("hanzo-engine/crates/*"))) + 3


@pytest.mark.parametrize("script", ["install.sh", "install.ps1"])
def test_an_installer_checks_what_it_installs(script, tmp_path):
    release, folder = tmp_path / "a [release]", tmp_path / "Zoë's $bin"
    release.mkdir()
    if script == "install.sh":
        command, name, archive = ["sh"], "hanzo-engine", release / f"hanzo-engine-linux-{platform.machine()}.tar.gz"
        with tarfile.open(archive, "w:gz") as file:
            file.add(PROGRAM, name)
    else:
        command, name = [program("pwsh"), "-NoProfile", "-File"], "hanzo-engine.exe"
        with zipfile.ZipFile(archive := release / "hanzo-engine-windows-x86_64.zip", "w") as file:
            file.write(PROGRAM, name)

    def install(checksum, source=str(release)):
        (release / "SHA256SUMS").write_text(f"{'0' * 64}  other.whl\n{checksum}  {archive.name}\n")
        quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
        variables = os.environ | quiet | {"HANZO_ENGINE_RELEASE": source, "HANZO_ENGINE_BIN": str(folder)}
        return subprocess.run([*command, DEPLOY / script], env=variables, capture_output=True, text=True)

    folder.mkdir()
    (folder / name).write_text("older")
    for checksum, source, words in [("f" * 64, str(release), "checksum"), ("", "", "HANZO_ENGINE_RELEASE")]:
        failed = install(checksum, source)
        assert failed.returncode != 0 and words in failed.stderr
        assert (folder / name).read_text() == "older"
    done = install(hashlib.sha256(archive.read_bytes()).hexdigest())
    assert "Installed hanzo-engine" in done.stdout, done.stderr
    assert os.listdir(folder) == [name] and (folder / name).read_bytes() == PROGRAM.read_bytes()
