"""Runs the orchestrator's own program, with a Kubernetes API and a snapshot agent that show it the test's cluster."""

import json
import queue
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import grpc

from verl_compat._grpc_schema import Schema
from verl_compat_adapters.timeslice.status import State

from .cluster import GROUP

AGENT = Schema(Path(__file__).with_name("agent.proto"))
# The orchestrator takes a node's name for its agent's address.
NODE = "127.0.0.1"


class Agent:
    def __init__(self, cluster):
        self._cluster, self._operations = cluster, []

    def Status(self, request, context):
        states = self._cluster.states().items()
        return AGENT.message("Jobs")(job_statuses=[{"job_id": job, "state": state} for job, state in states])

    def Snapshot(self, request, context):
        return self._begin(self._cluster.swap(request.job_id, State.RUNNING, State.SAVED), context)

    def Restore(self, request, context):
        return self._begin(self._cluster.swap(request.job_id, State.SAVED, State.RUNNING), context)

    def GetOperation(self, request, context):
        operation = self._operations[int(request.operation_id)]
        return AGENT.message("Progress")(status=(2 if operation.result() else 3) if operation.done() else 1)

    def _begin(self, operation, context):
        if operation is None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the job is in another state")
        self._operations.append(operation)
        return AGENT.message("Operation")(operation_id=str(len(self._operations) - 1))


class Kubernetes(BaseHTTPRequestHandler):
    """Lists and watches nodes and pods, and keeps the one ConfigMap that holds the locks."""

    def do_GET(self):
        url = urlsplit(self.path)
        kind, query = {"/api/v1/nodes": "Node", "/api/v1/pods": "Pod"}.get(url.path), parse_qs(url.query)
        if kind is None:
            self._answer(*((200, *self.server.locks) if self.server.locks else (404,)))
        elif "sendInitialEvents" in query:
            self._answer(400)  # the client falls back to a list
        elif "watch" in query:
            with suppress(OSError):
                self._watch(kind)
        else:
            self.server.listed[kind] = found = self._objects(kind)
            listing = {"apiVersion": "v1", "kind": f"{kind}List", "metadata": {"resourceVersion": "1"}}
            self._answer(200, "application/json", json.dumps(listing | {"items": [*found.values()]}).encode())

    def do_PUT(self):
        self.server.locks = self.headers["Content-Type"], self.rfile.read(int(self.headers["Content-Length"]))
        self._answer(200, *self.server.locks)

    do_POST = do_PUT

    def log_message(self, *arguments):
        pass

    def _answer(self, code, content_type="text/plain", body=b""):
        self.send_response(code)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(body)

    def _watch(self, kind):
        changes, known = queue.SimpleQueue(), self.server.listed[kind]
        self.server.cluster.on_change.append(lambda: changes.put(None))
        self._answer(200, "application/json")
        while not self.server.is_closed:
            now = self._objects(kind)
            for event, these, those in ("ADDED", now, known), ("DELETED", known, now):
                for name in these.keys() - those.keys():
                    self.wfile.write(json.dumps({"type": event, "object": these[name]}).encode() + b"\n")
            known = now
            with suppress(queue.Empty):
                changes.get(timeout=1)

    def _objects(self, kind):
        cluster = self.server.cluster
        if kind == "Node":
            labels = {NODE: {f"group.timeslice.io/{GROUP}": "true"} if cluster.has_node else {}}
        else:
            labels = {job: {"timeslice.io/job-id": job, "timeslice.io/group": GROUP} for job in cluster.pods}
        return {
            name: {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "uid": name, "labels": its_labels}}
            for name, its_labels in labels.items()
        }


class RealOrchestrator:
    pause = 0.4  # it looks at a waiting call once a second

    def __init__(self, cluster, program, folder, stack):
        self.cluster = cluster
        agent = grpc.server(ThreadPoolExecutor(4), handlers=[AGENT.handler("SnapshotAgentService", Agent(cluster))])
        agent_port = agent.add_insecure_port(f"{NODE}:0")
        agent.start()
        stack.callback(agent.stop, 0)

        api = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Kubernetes))
        api.cluster, api.locks, api.listed, api.is_closed = cluster, None, {}, False
        threading.Thread(target=api.serve_forever, daemon=True).start()
        stack.callback(api.shutdown)
        stack.callback(setattr, api, "is_closed", True)

        kubeconfig = {
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{api.server_port}"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{port}"
        self._log = stack.enter_context((folder / "orchestrator.log").open("a"))
        self._command = [program, f"--port={port}", "--metrics-port=0", f"--snapshot-agent-port={agent_port}"]
        self._command.append(f"--kubeconfig={folder / 'kubeconfig'}")

    def start(self):
        self._process = subprocess.Popen(self._command, env={}, stdout=self._log, stderr=self._log)

    def stop(self):
        self._process.kill()
        self._process.wait()
