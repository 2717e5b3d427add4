"""Fixes the date in a chat template, so that its prompts do not depend on the day of the run."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any

#: The date that the Llama 3 templates fall back to.
CHAT_TEMPLATE_DATE = datetime(2024, 7, 26)

_DIRECTIVE = re.compile(r"%[-_0^]?[A-Za-z]")
# transformers accepts only plain data as template variables, so a macro shadows its `strftime_now` function.
_STRFTIME_MACRO = (
    "{% macro strftime_now(format) %}{% set result = namespace(text=format) %}"
    "{% for directive, value in fixed_date_fields.items() %}"
    "{% set result.text = result.text.replace(directive, value) %}"
    "{% endfor %}{{ result.text }}{% endmacro %}\n"
)


def build_fixed_date_options(chat_template: str | None) -> dict[str, Any]:
    """Return the arguments of `apply_chat_template` that fix the date, or none if the template does not read it."""
    if chat_template is None or "strftime_now" not in chat_template:
        return {}
    fields = {}
    for directive in _DIRECTIVE.findall(chat_template):
        with suppress(ValueError):  # Jinja's own `{%if` matches too, and some platforms reject it.
            fields[directive] = CHAT_TEMPLATE_DATE.strftime(directive)
    return {"chat_template": _STRFTIME_MACRO + chat_template, "fixed_date_fields": fields}
