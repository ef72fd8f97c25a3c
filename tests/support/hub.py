"""A Hugging Face hub on the loopback address, with an empty cache."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants
from huggingface_hub.hf_api import api


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/(.*)", path)
        found = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.*)", path)
        if hub.is_down:
            return self.answer(503)
        if not found or (files := hub.repositories.get(found[1])) is None:
            return self.answer(401, X_Error_Code="RepoNotFound")
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        if found[2] not in ("main", commit):
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if listing:
            about = {"id": found[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(about | hub.cards.get(found[1], {})).encode())
        if found[1] in hub.gated:
            return self.answer(401, X_Error_Code="GatedRepo")
        if self.command == "GET":
            hub.downloads.append(found[3])
        content = files[found[3]]
        self.answer(200, content, X_Repo_Commit=commit, ETag=f'"{hashlib.sha1(content).hexdigest()}"')

    do_HEAD = do_GET


@contextmanager
def mock_hub(monkeypatch, cache):
    """Fill its `repositories`, each a dict of bytes by file name."""
    hub = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    hub.repositories, hub.cards, hub.gated, hub.requests, hub.downloads = {}, {}, set(), [], []
    hub.is_down = False
    address = f"http://127.0.0.1:{hub.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(api, "endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
