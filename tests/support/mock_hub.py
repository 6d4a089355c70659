"""A hub on loopback that serves a few models, and can misbehave."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

MODEL = "owner/model"
PAGE_ENTRIES = 4


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def describe(name, data):
    oid = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    entry = {"type": "file", "path": name, "size": len(data), "oid": oid}
    if name.endswith((".safetensors", ".bin", ".gguf")):
        large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        entry["lfs"] = large
    return entry


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", headers=None, n_sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:n_sent])

    def send_listing(self, files, url):
        hub = self.server
        start = int(parse_qs(url.query).get("cursor", ["0"])[0])
        end = start + PAGE_ENTRIES
        entries = [describe(*file) | hub.lies.get(file[0], {}) for file in files.items()]
        link = f'<{hub.pages_url or hub.url}{url.path}?cursor={end}>; rel="next"'
        headers = {"Link": link} if end < len(entries) else {}
        self.reply(200, json.dumps(entries[start:end]).encode(), headers)

    def send_file(self, files, name):
        hub = self.server
        entry = describe(name, files[name])
        if "lfs" in entry and hub.storage_url:
            return self.reply(302, headers={"Location": hub.storage_url + self.path})
        data = hub.damaged.get(name, files[name])
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.resumes else 0
        headers = {"ETag": f'"{entry.get("lfs", entry)["oid"]}"', "X-Repo-Commit": hub.commit}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if self.command == "GET":
            hub.downloads.append((name, start))
        return self.reply(206 if start else 200, data[start:], headers, hub.cuts.pop(name, None))

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.authorizations.append(self.headers.get("Authorization"))
        model = re.match(
            "(?:/api/models)?/(.*?)/(?:revision|tree|resolve)/", url.path + "/revision/"
        )[1]
        files = hub.files if model == MODEL else hub.others.get(model)
        name = unquote(url.path).removeprefix(f"/{model}/resolve/").partition("/")[2]
        refusals = hub.refusals.get("listing" if url.path.startswith("/api/") else name)
        if refusals:
            status, headers = refusals.pop(0)
            self.reply(status, headers=headers)
        elif hub.status != 200:
            self.reply(hub.status, headers=hub.refusal_headers)
        elif model in hub.moved:
            self.reply(307, headers={"Location": self.path.replace(model, hub.moved[model], 1)})
        elif files is None:
            self.reply(404)
        elif url.path in [
            f"/api/models/{model}/revision/{revision}" for revision in (*hub.revisions, hub.commit)
        ]:
            self.reply(200, json.dumps({"id": model, "sha": hub.commit}).encode())
        elif url.path == f"/api/models/{model}/tree/{hub.commit}":
            self.send_listing(files, url)
        elif name in files:
            self.send_file(files, name)
        elif "/resolve/" in url.path:
            self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.commit})
        else:
            self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})

    def do_HEAD(self):
        self.do_GET()


class MockHub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.commit, self.revisions = files, "c" * 40, ["main", "refs%2Fpr%2F1"]
        self.others = {}  # the files of more models than MODEL, by id
        self.status, self.resumes, self.storage_url, self.pages_url = 200, True, None, None
        self.cuts, self.damaged, self.lies = {}, {}, {}  # each by file name
        self.refusal_headers = {"Retry-After": 0}
        self.refusals = {}  # by file name or "listing": the (status, headers) to give first
        self.moved = {}  # new ids, by old ones
        self.downloads, self.authorizations = [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def replace_real_hub(self, monkeypatch, home):
        for name in [
            name
            for name in os.environ
            if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_OFFLINE"))
        ]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", self.url)
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
