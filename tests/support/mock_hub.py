"""A Hugging Face hub on loopback, with one data set: the files of a folder."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlparse

NAME, COMMIT = "someone/notes", "c" * 40


def _entry(folder, path):
    kind = "directory" if path.is_dir() else "file"
    return {
        "type": kind,
        "path": str(path.relative_to(folder)),
        "size": path.stat().st_size,
        "oid": "a" * 40,
    }


def _answer(folder, path, query, body):
    """Bytes, or a value for JSON, or None."""
    if found := re.fullmatch(rf"/datasets/{NAME}/resolve/[^/]+/(.*)", path):
        return (folder / found[1]).read_bytes() if (folder / found[1]).is_file() else None
    if found := re.fullmatch(rf"/api/datasets/{NAME}/tree/[^/]+/?(.*)", path):
        paths = (folder / found[1]).glob("**/*" if "recursive=true" in query.lower() else "*")
        return (
            [_entry(folder, each) for each in sorted(paths)]
            if (folder / found[1]).is_dir()
            else None
        )
    if path.startswith(f"/api/datasets/{NAME}/paths-info/"):
        return [
            _entry(folder, folder / n) for n in parse_qs(body)["paths"] if (folder / n).exists()
        ]
    if re.fullmatch(rf"/api/datasets/{NAME}(/revision/.*)?", path):
        files = [
            {"rfilename": str(f.relative_to(folder))} for f in folder.rglob("*") if f.is_file()
        ]
        return {"id": NAME, "sha": COMMIT, "siblings": files}
    return None


@contextlib.contextmanager
def serving(folder):
    """Yields the value for HF_ENDPOINT."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url, body = (
                urlparse(self.path),
                self.rfile.read(int(self.headers["Content-Length"] or 0)),
            )
            found = _answer(Path(folder), unquote(url.path), url.query, body.decode())
            content = found if isinstance(found, bytes) else json.dumps(found).encode()
            self.send_response(404 if found is None else 200)
            headers = {
                "Content-Length": len(content),
                "X-Repo-Commit": COMMIT,
                "ETag": hashlib.sha1(content).hexdigest(),
            }
            if found is None:
                headers["X-Error-Code"] = "EntryNotFound" if NAME in url.path else "RepoNotFound"
            for key, value in headers.items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(content * (self.command != "HEAD"))

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
