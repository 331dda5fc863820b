"""Enough of the Hugging Face hub to download from, on a local port."""

import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

GATED = (401, "GatedRepo", "Access to this model is restricted. You must have access to it and be authenticated.")


def files_of(folder):
    """A checkpoint folder's files as they are published, with the voices in an archive."""
    voices = io.BytesIO()
    with tarfile.open(fileobj=voices, mode="w:gz") as archive:
        archive.add(folder / "voices", "voices")
    files = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}
    return files | {"voices.tgz": voices.getvalue()}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repo, _, name = self.path[1:].partition("/resolve/")
        files = self.server.repositories.get(repo)
        revision, _, name = name.partition("/")
        commit = revision if revision in self.server.earlier else self.server.commit
        self.body = self.server.earlier.get(commit, files or {}).get(name)
        if self.body is None:
            status, code, message = self.server.refusal if files is None else (404, "EntryNotFound", "No entry")
            headers = {"X-Error-Code": code, "X-Error-Message": message}
        else:
            status, headers = 200, {"ETag": f'"{hashlib.sha1(self.body).hexdigest()}"'}
        self.send_response(status)
        for header, value in {**headers, "X-Repo-Commit": commit, "Content-Length": len(self.body or b"")}.items():
            if value is not None:
                self.send_header(header, str(value))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body or b"")

    def log_message(self, *arguments):
        pass


class MockHub(HTTPServer):
    """`repositories` maps each name to its files. Any other gets `refusal`: a status, an error code and a message."""

    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories, self.refusal = repositories, GATED
        self.commit, self.earlier = "a" * 40, {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def push(self, repo, changes):
        """A new commit. The one before can still be asked for by its hash."""
        self.earlier[self.commit] = self.repositories[repo]
        self.repositories[repo] = self.repositories[repo] | changes
        self.commit = hashlib.sha1(self.commit.encode()).hexdigest()

    def server_close(self):
        self.shutdown()
        super().server_close()
