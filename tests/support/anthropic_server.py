"""A mock Anthropic API on the loopback interface. It validates requests and responses against the SDK's types."""

import contextlib
import functools
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from tempfile import TemporaryDirectory
from unittest import mock

from anthropic.types import Message
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from pydantic import ConfigDict, TypeAdapter

from evalcallbacks.tasks.judge.task import Judge

DUMMY_API_KEY = "dummy-key-for-loopback-0123456789"
HAIKU = "claude-haiku-4-5-20251001"
USAGE = {"input_tokens": 600, "output_tokens": 80}
#: The cost of `USAGE` at Haiku's $1 and $5 per million tokens.
DOLLARS_PER_REQUEST = 0.001


@functools.cache
def _get_request_adapter():
    return TypeAdapter(list[MessageCreateParamsNonStreaming], config=ConfigDict(extra="forbid"))


def validate_request(request):
    (validated,) = _get_request_adapter().validate_python([request])
    assert list(validated["messages"])  # pydantic validates an iterable lazily.


def build_message_response(text, *, stop_reason="end_turn", model=HAIKU):
    body = {"id": "msg_1", "type": "message", "role": "assistant", "model": model, "stop_reason": stop_reason}
    body |= {"content": [{"type": "text", "text": text}], "usage": USAGE}
    return 200, Message.model_validate(body).model_dump_json(), {}


def build_grade_response(request, grade=4, **options):
    """Return a successful response that follows the request's schema."""
    keys = request["output_config"]["format"]["schema"]["required"]
    return build_message_response(
        json.dumps({key: {"reason": "Fine.", "winner": "tie"}.get(key, grade) for key in keys}), **options
    )


def build_error_response(status, kind, text="no", **headers):
    return status, json.dumps({"type": "error", "error": {"type": kind, "message": text}}), headers


def get_user_message(request):
    return request["messages"][0]["content"]


class MockAnthropicServer(ThreadingHTTPServer):
    """`reply(request)` returns a status, a body and headers, or None to drop the connection."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reply = build_grade_response
        self.requests = []
        self.validation_errors = []
        self.shutdown_event = threading.Event()

    def create_judge(self, prompts=None, **options):
        return Judge(prompts, base_url=self.url, **options)

    def hang(self, seconds=None):
        self.shutdown_event.wait(seconds)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request)
        if (authorization := self.headers["authorization"]) != f"Bearer {DUMMY_API_KEY}":
            reply = build_error_response(401, "authentication_error", f"invalid key: {authorization}")
        else:
            try:
                assert self.path == "/v1/messages"
                validate_request(request)
            except (AssertionError, ValueError) as exception:
                self.server.validation_errors.append(exception)
            reply = self.server.reply(request)
        if reply is not None:
            self._send(*reply)

    def _send(self, status, body, headers):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"content-type": "application/json", **headers}.items():
                self.send_header(name.replace("_", "-"), value)
            self.send_header("content-length", str(len(body.encode())))
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_mock_api():
    """Start the server, and replace every API key, profile, URL and proxy in the environment with a dummy."""
    environment = {
        key: value for key, value in os.environ.items() if "ANTHROPIC" not in key and "proxy" not in key.lower()
    }
    _get_request_adapter()
    with MockAnthropicServer() as api, TemporaryDirectory() as config_directory:
        overrides = {
            "ANTHROPIC_API_KEY": DUMMY_API_KEY,
            "ANTHROPIC_BASE_URL": api.url,
            "ANTHROPIC_CONFIG_DIR": config_directory,
        }
        threading.Thread(target=api.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with mock.patch.dict(os.environ, environment | overrides, clear=True):
                yield api
        finally:
            api.shutdown_event.set()
            api.shutdown()
    assert not api.validation_errors
