"""The hub's own client, against a small hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import save

import dnnwrap as dw

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")

COMMIT = "c0" * 20


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        revision, _, name = self.path.removeprefix("/org/repo/resolve/").partition("/")
        if "/resolve/" in self.path:  # the client also asks about itself
            hub.asked.append((name, revision))
        content = hub.files.get(name, b"")
        status, code = hub.fault or ((200, None) if content else hub.absent)
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.fault, server.absent = [], None, (404, "EntryNotFound")
    server.state = load("random", params={"width": 4}).state_dict()
    server.files = {
        "model.safetensors": save({f"body.{key}": each for key, each in server.state.items()}),
        "config.json": json.dumps({"conv_dim": [4] * 7}).encode(),
        "preprocessor_config.json": b'{"do_normalize": false}',
    }
    # The client reads its environment once, into these.
    template = "/{repo_id}/resolve/{revision}/{filename}"
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def load(source="hf:org/repo", **options):
    return dw.load("wav2vec2-base", source, device="cpu", **options)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ((401, "GatedRepo"), "is gated. Ask for access"),
        ((403, "GatedRepo"), "is gated. Ask for access"),
        ((404, "RevisionNotFound"), "has no revision 'v2'"),
        ((401, "RepoNotFound"), "is not found, or is private"),
        ((503, None), r"answers 503 \(Service Unavailable\). Try again later"),
        ((429, None), "answers 429"),
    ],
)
def test_an_error_keeps_its_cause_and_costs_one_request(hub, fault, words):
    hub.fault = fault
    with pytest.raises(dw.InputError, match=f"from hf:org/repo@v2: .*{words}") as raised:
        load("hf:org/repo@v2")
    assert raised.value.__cause__.response.status_code == fault[0]
    assert len(hub.asked) == 1


def test_no_network(hub, monkeypatch):
    stop(hub)
    with pytest.raises(dw.InputError, match=r"refused.*Check the network"):
        load()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(dw.InputError, match="HF_HUB_OFFLINE is set"):
        load()


def test_a_file_that_is_not_there(hub):
    with pytest.raises(dw.InputError, match=r"cannot get x\.pt from hf:org/repo/x\.pt: .*no such"):
        load("hf:org/repo/x.pt")
    with pytest.raises(dw.InputError, match="must have the form"):
        load("hf:repo")
    hub.fault = (403, None)
    with pytest.raises(dw.InputError, match="answers 403"):
        load()


@pytest.mark.parametrize("absent", [(404, "EntryNotFound"), (403, None), (404, None)])
def test_a_warm_cache_outlasts_the_hub(hub, absent):
    hub.absent, hub.files["pytorch_model.bin"] = absent, hub.files.pop("model.safetensors")
    assert not load().interface.features.normalize
    hub.fault, hub.asked = (503, None), []
    assert not load().interface.features.normalize
    assert len(hub.asked) == 1
    stop(hub)
    assert not load().interface.features.normalize


def test_a_cache_of_weights_alone_loads_with_a_warning(hub):
    hf_hub_download("org/repo", "model.safetensors")
    hub.fault = (503, None)
    with pytest.warns(UserWarning, match=r"configuration could not be fetched.*config\.json.*503"):
        load(params={"width": 4})


def test_needed_shards_and_the_configuration_come_from_the_commit_of_the_index(hub):
    index = {
        "weight_map": {f"body.{k}": "model.safetensors" for k in hub.state} | {"head": "other"}
    }
    hub.files["model.index.json"] = json.dumps(index).encode()
    hub.files = {f"sub/{name}": content for name, content in hub.files.items()}
    assert not load("hf:org/repo/sub/model.index.json@v2").interface.features.normalize
    later = [
        "model.safetensors",
        "config.json",
        "preprocessor_config.json",
        "processor_config.json",
    ]
    assert set(hub.asked) == {("sub/model.index.json", "v2")} | {
        (f"sub/{n}", COMMIT) for n in later
    }
