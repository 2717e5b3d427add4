"""Graders that answer a `Question`: the Anthropic API, or a user's function. `JudgeClient` handles retries."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from evalcallbacks.errors import SetupError
from evalcallbacks.tasks.judge.prompt import GradingError, Question

if TYPE_CHECKING:
    from anthropic import APIStatusError

DEFAULT_MODEL = "claude-haiku-4-5-20251001"
#: An upper bound on the input tokens that the API adds: message framing and its structured output prompt.
MAX_OVERHEAD_TOKENS = 1_000
_FAILURE_REASONS = {"end_turn": None, "refusal": "refusal", "max_tokens": "cut_off"}


class TokenUsage(NamedTuple):
    """The token counts of one request."""

    input: int
    output: int


class GraderResponse(NamedTuple):
    """A grader's raw response. If `failure_reason` is set, `content` must not be parsed."""

    content: object
    model: str
    usage: TokenUsage
    failure_reason: str | None = None


class Grader(ABC):
    """Sends single requests to the judge model."""

    model: str

    @abstractmethod
    def send_request(self, question: Question, timeout: float) -> GraderResponse:
        """Make one attempt within `timeout` seconds. Raises `GradingError` if there is no response."""

    def get_max_usage(self, question: Question) -> TokenUsage:
        """Return the maximum usage that one attempt can be billed for."""
        return estimate_usage(question)


def estimate_usage(question: Question) -> TokenUsage:
    """Estimate the usage of a request, assuming three bytes per token."""
    return TokenUsage(_count_request_bytes(question) // 3, 40 + 6 * len(question.rubric))


class FunctionGrader(Grader):
    """Calls a user's function. It reports no usage, so the token counts are estimated."""

    def __init__(self, function: Callable[[Question], object], model: str) -> None:
        self.function = function
        self.model = model

    def send_request(self, question: Question, timeout: float) -> GraderResponse:
        try:
            content = self.function(question)
        except ConnectionError, TimeoutError:
            raise GradingError("outage", retry_after=0.0, billed=True) from None
        except Exception as error:
            config_error = f"the grader raised {type(error).__name__}: {error}"
            raise GradingError("error", billed=True, config_error=config_error) from None
        return GraderResponse(content, self.model, estimate_usage(question), "refusal" if content is None else None)


class ClaudeGrader(Grader):
    """Calls the Anthropic API with the credentials that its SDK finds in the environment."""

    def __init__(self, model: str, base_url: str | None) -> None:
        import anthropic

        self.model = model
        # Newer models may generate reasoning tokens, which count toward max_tokens.
        self.max_tokens = 512 if model.startswith("claude-haiku-4-5") else 4096
        try:
            # The SDK's retries and tracing would advance the global `random` state, which training may use.
            self.client = anthropic.Anthropic(base_url=base_url, max_retries=0, open_telemetry=False)
        except anthropic.AnthropicError as error:
            raise SetupError(f"Judge: ANTHROPIC_API_KEY is not set, and no profile could be loaded: {error}") from None
        if not (self.client.api_key or self.client.auth_token or self.client.credentials):
            raise SetupError("Judge: ANTHROPIC_API_KEY is not set. Set it, or pass a function as `grader`.")
        self._key = self.client.api_key or self.client.auth_token
        if self._key and not re.fullmatch(r"[!-~]+", self._key):
            raise SetupError("Judge: the Anthropic API key contains whitespace or an invalid character. Set it again.")

    def send_request(self, question: Question, timeout: float) -> GraderResponse:
        import anthropic

        # SDK exceptions must not propagate, even as a cause: they contain the request and its API key.
        try:
            message = self.client.messages.create(
                model=self.model,
                max_tokens=self.max_tokens,
                system=question.instructions,
                messages=[{"role": "user", "content": question.material}],
                output_config={"format": {"type": "json_schema", "schema": question.schema}},
                timeout=timeout,
            )
            text = "".join(block.text for block in message.content if block.type == "text")
            usage = TokenUsage(int(message.usage.input_tokens), int(message.usage.output_tokens))
            failure_reason = _FAILURE_REASONS.get(message.stop_reason or "", "unparseable")
            return GraderResponse(text, str(message.model), usage, failure_reason)
        except anthropic.APIStatusError as error:
            failure = self._convert_status_error(error)
        except anthropic.APIConnectionError as error:
            was_sent = type(error.__cause__).__name__ not in ("ConnectError", "ConnectTimeout")
            cause = "timeout" if was_sent and isinstance(error, anthropic.APITimeoutError) else "outage"
            failure = GradingError(cause, retry_after=0.0, billed=was_sent)
        except anthropic.CredentialsError as error:
            failure = GradingError("rejected", config_error=f"cannot load Anthropic credentials: {error}")
        except Exception:  # The SDK does not validate responses, so a malformed one can raise anything.
            failure = GradingError("unparseable", billed=True)
        raise failure

    def get_max_usage(self, question: Question) -> TokenUsage:
        # A token is at least one byte.
        return TokenUsage(_count_request_bytes(question) + MAX_OVERHEAD_TOKENS, self.max_tokens)

    def _convert_status_error(self, error: APIStatusError) -> GradingError:
        status = error.status_code
        message = str(error.api_message or "no reason given")
        message = message.replace(self._key, "<key>") if self._key else message
        code = f" {error.error_code[:100]!r}" if error.error_code else ""
        response = f"HTTP {status}{code}: {message[:300]!r}"
        # A spend limit can arrive as a 429, with or without an error code, but waiting does not lift it.
        if status == 402 or re.search(r"spend[ _]limit", code + message, re.IGNORECASE):
            detail = f"the Anthropic account is at a spend limit or out of credit ({response})"
            return GradingError("spend_limit", detail=detail)
        headers = error.response.headers
        should_retry = headers.get("x-should-retry", "").lower()
        if status in (408, 409, 429) or status >= 500 or should_retry == "true":
            cause = "rate_limit" if status == 429 else "outage"
            billed = status == 504  # A gateway that timed out may have left the request running.
            if should_retry == "false":
                return GradingError(cause, billed=billed, detail=f"the API sent x-should-retry: false ({response})")
            return GradingError(cause, retry_after=_parse_retry_after(headers.get("retry-after", "")), billed=billed)
        hint = {
            401: "the key was rejected. Check ANTHROPIC_API_KEY",
            404: f"there is no model {self.model!r}. Check `model`",
        }.get(status, f"the API rejected a request to {self.model!r}")
        return GradingError("rejected", config_error=f"{hint} ({response})")


def _count_request_bytes(question: Question) -> int:
    return len((question.instructions + question.material + json.dumps(question.schema)).encode(errors="replace"))


def _parse_retry_after(retry_after: str) -> float:
    try:
        return 0.0 if math.isnan(float(retry_after)) else float(retry_after)
    except ValueError:
        return 0.0
