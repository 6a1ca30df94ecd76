"""A real `mirgemm serve` on the loopback address, and plain requests to it."""

import http.client
import json
import os
import re
import subprocess
import time
from contextlib import closing

from engine_support import THINK, edit_json, start_command, talking

KEY, NAME, QUEUE, CONTEXT = "sesame", "tiny", 40, 1024
MARKS = *THINK, "<tool_call>", "</tool_call>"
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }}? {% endfor %}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}\n{% endfor %}"
    "assistant:{{ '<think>' if enable_thinking }}"
)
HI = [{"role": "user", "content": "Hi"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PATIENCE = 120  # seconds; only a guard against a hang


def chatting(folder):
    """A tiny checkpoint that has room for a long answer."""
    model = talking(folder, markers=MARKS, template=TEMPLATE)
    edit_json(model / "config.json", max_position_embeddings=CONTEXT)
    edit_json(model / "tokenizer_config.json", eos_token="</s>")
    return model


class Server:
    """With a GPU it runs on that. Its standard error is in `log`."""

    def __init__(self, model):
        self.model, self.log = model, model.with_name("server.log")
        flags = "--port", 0, "--served-model-name", NAME, "--max-queue", QUEUE, "--deterministic"
        limits = "--kv-cache-tokens", 8192, "--max-num-seqs", 16
        with self.log.open("w") as log:
            environment = os.environ | {"MIRGEMM_API_KEY": KEY}
            self.process = start_command("serve", model, *flags, *limits, stderr=log, env=environment)
        try:
            wait_for(lambda: self.process.poll() is not None or "Serving" in self.log.read_text(), 5 * PATIENCE)
            address = re.search(r"http://127\.0\.0\.1:(\d+)", self.log.read_text())
            assert address, self.log.read_text()
        except BaseException:
            self.process.kill()
            raise
        self.url, self.port = address[0], int(address[1])

    def send(self, path, body=None, key=KEY):
        """Gives the connection, whose response has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, {"Authorization": f"Bearer {key}"})
        return connection

    def ask(self, path, body=None, key=KEY):
        """The status, and the body: parsed if it is JSON."""
        with closing(self.send(path, body, key)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if response.getheader("content-type") == "application/json" else text

    def metrics(self):
        lines = (line.rpartition(" ") for line in self.ask("/metrics")[1].splitlines() if not line.startswith("#"))
        return {name.removeprefix("mirgemm_"): float(value) for name, _, value in lines}

    def wait_until_idle(self):
        wait_for(lambda: not any(map(self.metrics().get, ("queue", "running", "waiting", "kv_cache_usage"))))

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def events(text):
    *chunks, done = (line.removeprefix("data: ") for line in text.strip().split("\n\n"))
    assert done == "[DONE]"
    return list(map(json.loads, chunks))
