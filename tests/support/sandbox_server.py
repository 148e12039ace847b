"""Stands in for Sandbox Fusion, on loopback. It runs nothing, and answers as for code that prints 7."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def sandbox_server():
    """Yields its url, and the list of the requests that it gets."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            result = {"status": "Finished", "stdout": "7", "return_code": 0}
            self.wfile.write(json.dumps({"status": "Success", "run_result": result}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/run_code", asked
        finally:
            server.shutdown()
