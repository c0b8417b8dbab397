"""TensorBoard on a folder, in headless Chromium, both on the loopback address."""

import base64
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

# The text of the page, through the shadow roots of TensorBoard's older tabs. Nothing is put
# between two nodes, since a card's title is cut in two where it may be shortened.
ALL_TEXT = """
const text = node => node.nodeType === 3 ? node.textContent : node.nodeName === "STYLE" ? "" :
    [...(node.shadowRoot?.childNodes ?? []), ...node.childNodes].map(text).join("");
return [...document.body.children].filter(n => n.nodeName !== "SCRIPT").map(text).join("");
"""
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--window-size=1500,1000"),
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def request(url, body=None, method=None):
    data = None if body is None else json.dumps(body).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, data, method=method), timeout=60) as reply:
        return json.load(reply)


def wait_for(condition, seconds=60):
    for _ in range(2 * seconds):
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        time.sleep(0.5)
    raise TimeoutError


@contextlib.contextmanager
def serving(command):
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            yield
        finally:
            server.terminate()


class Page:
    def __init__(self, session, board):
        self.session, self.board = session, board

    def open(self, tab):
        request(f"{self.session}/url", {"url": "about:blank"})
        request(f"{self.session}/url", {"url": f"{self.board}/#{tab}"})

    def run(self, script):
        return request(f"{self.session}/execute/sync", {"script": script, "args": []})["value"]

    def shows(self, *words):
        return wait_for(lambda: all(word in self.run(ALL_TEXT) for word in words))

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(request(f"{self.session}/screenshot")["value"]))


@contextlib.contextmanager
def tensorboard_page(logdir, profile):
    board_port, driver_port = free_port(), free_port()
    board, driver = f"http://127.0.0.1:{board_port}", f"http://127.0.0.1:{driver_port}"
    tensorboard = [sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}"]
    tensorboard += ["--host=127.0.0.1", f"--port={board_port}", "--load_fast=false"]
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * is_root]
    options = {"goog:chromeOptions": {"binary": shutil.which("chromium"), "args": flags}}
    with serving(tensorboard), serving(["chromedriver", f"--port={driver_port}"]):
        wait_for(lambda: request(f"{board}/data/runs") and request(f"{driver}/status"))
        started = request(f"{driver}/session", {"capabilities": {"alwaysMatch": options}})
        session = f"{driver}/session/{started['value']['sessionId']}"
        try:
            yield Page(session, board)
        finally:
            request(session, method="DELETE")
