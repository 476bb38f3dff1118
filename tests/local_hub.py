"""The part of the hub's HTTP API that its client uses, on loopback, for one repository."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub

REPO = "owner/model"


def _entry(name, content):
    entry = {"type": "file", "path": name, "size": len(content)}
    entry["oid"] = hashlib.sha1(content).hexdigest()
    if name.endswith(("safetensors", "gguf")):
        sha256 = hashlib.sha256(content).hexdigest()
        entry["lfs"] = {"oid": sha256, "size": len(content), "pointerSize": 130}
    return entry


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(f"{self.command} {path}")
        if hub.busy and hub.busy.pop(0):
            return self.answer(503)
        found = re.search(rf"{REPO}/(revision|tree|resolve|paths-info)/([^/]+)/?(.*)", path)
        route, revision, name = found.groups() if found else ("revision", "main", "")
        if (commit := hub.branches.get(revision, revision)) not in hub.commits:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if route == "revision":
            siblings = [{"rfilename": name} for name in files]
            return self.answer(200, {"id": REPO, "sha": commit, "siblings": siblings})
        if route != "resolve":
            return self.answer(200, [_entry(*each) for each in files.items()])
        entry, content = _entry(name, files[name]), hub.spoil(name, files[name])
        headers = {"X-Repo-Commit": commit, "ETag": entry.get("lfs", entry)["oid"]}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, content[int(span[1]) : int(span[2]) + 1], headers)
        hub.downloaded += [name] * (self.command == "GET")
        return self.answer(200, content, headers)

    do_HEAD = do_POST = do_GET

    def answer(self, status, body=b"", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """`busy` says, for each coming request, whether it gets a 503."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.branches = {}, {}
        self.busy, self.requests, self.downloaded = [], [], []
        self.spoil = lambda name, content: content

    def push(self, files, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        return commit


@contextlib.contextmanager
def serving(monkeypatch, cache):
    with Hub() as hub:
        url, constants = f"http://127.0.0.1:{hub.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setenv("HF_ENDPOINT", url)  # For child processes.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr("time.sleep", lambda _: None)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()
        huggingface_hub.HfFileSystem.clear_instance_cache()
