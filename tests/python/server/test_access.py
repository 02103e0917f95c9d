"""Keys, origins and host names."""

import openai
import pytest

from support import CHAT, MODEL, Server, assert_error, user


def test_an_api_key_guards_all_but_health_the_pages_and_generated_images():
    with Server.of_model("--ui", key="open sesame", HANZO_ENGINE_API_KEY="open sesame") as server:
        assert server.client.models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="open").models.list()
        for headers in [{"x-api-key": "open sesame"}, {"Authorization": "bearer open sesame"}]:
            assert server.send("/v1/models", headers=headers).status == 200
        for path, operations in server.send("/openapi.json", headers={}).json["paths"].items():
            response = server.send(path, {} if "post" in operations else None, headers={})
            # An image's name is its own secret, so that a page can show it.
            assert response.status == {"/health": 200, "/v1/images/files/{name}": 404}.get(path, 401), path
        assert server.send("/ui/", headers={}).status == 200


def test_a_web_page_cannot_drive_a_loopback_server(server):
    body = {"messages": user("a"), "max_tokens": 1}
    for headers in [{"Origin": "https://example.com"}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}]:
        assert_error(server.send(CHAT, body, headers), 403, "`Origin`")
    for host in ["example.com", "localhost.example.com:80", "127.0.0.1.example.com"]:
        assert_error(server.send(CHAT, body, {"Host": host, "Origin": f"http://{host}"}), 403, "`Host`")
    for host in [f"localhost:{server.port}", "[::1]:80"]:
        response = server.send(CHAT, body, {"Host": host, "Origin": f"http://{host}"})
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, None)


def test_named_origins_and_hosts_are_let_in():
    with Server.of_model(
        "--cors-origin=https://app.example.com/", "--allowed-host=llm.example.com", "--api-key=k", key="k"
    ) as server:
        asking = {
            "Origin": "https://app.example.com",
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        preflight = server.send(CHAT, headers=asking, method="OPTIONS")
        assert preflight.getheader("access-control-allow-origin") == "https://app.example.com"
        assert preflight.getheader("access-control-allow-headers") == "authorization"
        assert_error(server.send(CHAT, headers=asking | {"Origin": "https://example.com"}, method="OPTIONS"), 403)
        assert server.send("/health", headers={"Host": "llm.example.com"}).status == 200
        assert_error(server.send("/ui/"), 404)


@pytest.mark.parametrize("path", ["models/load", "models/unload", "load_lora_adapter", "unload_lora_adapter"])
def test_without_a_key_nothing_is_loaded_through_a_proxy(server, path):
    # The empty body is a 400 once the caller has been let in.
    assert_error(server.send(f"/v1/{path}", {}), 400)
    for name in ["X-Forwarded-For", "X-Forwarded-Host", "Forwarded", "X-Real-IP", "Via", "Host"]:
        assert_error(server.send(f"/v1/{path}", {}, {name: "192.0.2.1"}), 403, "--api-key")
    with server.connect() as old:
        old.sendall(f"POST /v1/{path} HTTP/1.0\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{{}}".encode())
        assert old.recv(100).split()[1] == b"403"


@pytest.mark.parametrize(
    ("flag", "headers"),
    [("--allowed-host=llm.example.com", {}), ("--cors-origin=*", {"Origin": "https://example.com"})],
)
def test_the_strangers_that_a_flag_lets_in_load_nothing_without_a_key(flag, headers):
    with Server.of_model(flag) as server:
        assert server.send("/v1/models", headers=headers).status == 200
        assert_error(server.send("/v1/models/unload", {"model": MODEL}, headers), 403, "--api-key")


@pytest.mark.parametrize(("key", "status"), [(None, 403), ("k", 200)])
def test_an_exposed_server_changes_its_models_only_with_a_key(key, status):
    with Server.of_model("--host=0.0.0.0", *([f"--api-key={key}"] if key else []), key=key) as server:
        assert server.send("/health", headers={"Host": "llm.example.com"}).status == 200
        assert server.send("/v1/models/load", {"model_id": MODEL, "name": "b"}).status == status
        assert server.send("/v1/models/unload", {"model": MODEL}).status == status
