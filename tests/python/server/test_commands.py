"""Config files, and the commands around the server."""

import http.server
import re
import subprocess
import threading

import pytest
import tomllib

from support import MODEL, TESTS, Server, run, user

SAMPLE = (TESTS / "samples/config-v1.toml").read_text()


@pytest.mark.parametrize(
    "saved",
    [SAMPLE.encode(), SAMPLE.replace("\n", "\r\n").replace("Q4K", "q4_k").encode("utf-8-sig"), SAMPLE.encode("utf-16")],
    ids=["as released", "BOM and CRLF", "UTF-16"],
)
def test_a_config_of_version_1_is_served(tmp_path, saved):
    (tmp_path / "config.toml").write_bytes(saved)
    with Server("from-config", "-f", tmp_path / "config.toml", key="sample") as server:
        assert [(model.id, model.context_length) for model in server.client.models.list()] == [
            ("small", 512),
            (MODEL, 8192),
        ]
        assert "<|user|>" in server.send("/apply-template", {"model": MODEL, "messages": user("a")}).json["prompt"]
        assert server.send("/ui/").status == server.chat().status == 200
        assert server.send("/v1/models", headers={}).status == 401


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("port =", "prot =", "did you mean `port`?"),
        ("[server]", "[sever]", "did you mean `server`?"),
        ("max_seqs", "max-seqs", "did you mean `max_seqs`?"),
        ('"Q4K"', '"Q4Z"', "`Q4Z` is not one of"),
        ('"64MiB"', '"lots"', "not a size"),
        ("max_seqs = 4", "max_seqs = 0", "invalid `max_seqs`"),
        ("threads = 1", 'threads = "one"', "line 7"),
        ("port = 0", "port = 70000", "line 23"),
        ("version = 1", "version = 2", "version 2"),
        ('name = "small"\n', "", "two models are named"),
        (SAMPLE, "", "no model"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_in_a_config_is_explained(tmp_path, old, new, words):
    (tmp_path / "config.toml").write_text(SAMPLE.replace(old, new))
    outcome = run("from-config", "-f", tmp_path / "config.toml")
    assert outcome.returncode == 1 and words in outcome.stderr, outcome.stderr


def test_a_port_that_is_taken_is_explained(server):
    outcome = run("serve", MODEL, "--port", server.port)
    assert outcome.returncode == 1 and "cannot listen" in outcome.stderr


def test_tune_measures_and_writes_a_config_that_serves(tmp_path):
    path = tmp_path / "tuned.toml"
    arguments = ["tune", "-m", MODEL, "--prefill=16", "--decode=4", "--context-length=99", "--emit-config", path]
    arguments += ["--device=cpu", "--cache-size=64MiB"]
    table = run(*arguments).stdout
    assert {"none", "8", "4"} <= set(re.findall(r"^(\S+) .* [\d.]+ +[\d.]+$", table, re.MULTILINE))
    given = {"context_length": 99, "device": "cpu", "cache_size": "64MiB"}
    assert given.items() <= tomllib.loads(path.read_text())["model"].items()
    assert "exists" in run(*arguments).stderr
    path.write_text(path.read_text() + "[server]\nport = 0\n")
    with Server("from-config", "-f", path) as server:
        assert server.chat().status == 200


def test_cache_clean_says_what_it_will_delete_and_asks(tmp_path):
    for name in ["models--acme--a", "models--acme--b", "datasets--acme--c"]:
        (tmp_path / name / "snapshots").mkdir(parents=True)
        (tmp_path / name / "blob").write_bytes(bytes(2048))
        (tmp_path / name / "snapshots/link").symlink_to("../blob")

    def cache(*arguments, stdin=""):
        outcome = run("cache", *arguments, stdin=stdin, HF_HUB_CACHE=str(tmp_path))
        return (
            outcome.returncode,
            re.findall(r"2.0 KiB  acme/(\w)", outcome.stdout),
            "".join(sorted(path.name[-1] for path in tmp_path.iterdir())),
        )

    assert cache("list") == (0, ["a", "b"], "abc")
    assert cache("clean") == cache("clean", stdin="n\n") == (1, ["a", "b"], "abc")
    assert cache("clean", "acme/z", "--yes") == (1, [], "abc")
    assert cache("clean", "acme/a", stdin="y\n") == (0, ["a"], "bc")
    assert cache("clean", "--yes") == (0, ["b"], "c")


class WhoAmI(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        known = self.path == "/api/whoami-v2" and self.headers["Authorization"] == "Bearer hf_good"
        self.send_response(200 if known else 401)
        self.end_headers()
        self.wfile.write(b'{"name": "tester", "type": "user"}' if known else b"{}")


def test_login_saves_only_a_good_token_and_doctor_sees_it(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), WhoAmI) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {
            "HF_HOME": str(tmp_path),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "NO_PROXY": "127.0.0.1",
        }
        assert "not logged in" in run("doctor", **variables).stdout
        assert "tester" in run("login", stdin="hf_good\n", **variables).stderr
        assert "refused" in run("login", "--token=hf_bad", **variables).stderr
        assert ((tmp_path / "token").read_text(), (tmp_path / "token").stat().st_mode & 0o777) == ("hf_good", 0o600)
        assert "logged in as tester" in run("doctor", **variables).stdout
        hub.shutdown()


def test_completions_work_in_bash():
    script = run("completions", "bash").stdout + '\nf=$(complete -p hanzo-engine | sed "s/.*-F //; s/ .*//")'
    script += '\nCOMP_WORDS=(hanzo-engine fr); COMP_CWORD=1; $f hanzo-engine fr hanzo-engine; echo "${COMPREPLY[@]}"'
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout == "from-config\n"
