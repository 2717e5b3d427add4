"""Finds the one program that a completion gives as its answer, among prose, examples and drafts.

The choice never depends on a test's outcome: trying each draft would raise pass@1. `worker` loads this file by
path, so it imports only the standard library.
"""

import ast
import builtins
import re
import symtable
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

Statements = list[ast.stmt]

_OPENING_FENCE = re.compile(
    r"(?:^(?P<indent>[ \t]*)|(?<!`))(?P<marker>`{3,}|~{3,})[ \t]*(?P<language>[\w+#-]*)[^`\n]*$", re.M
)
_PYTHON_LANGUAGE = re.compile(r"(i?python|py)\d*", re.IGNORECASE)
_CODE_START = re.compile(r"([ \t]*)((async +)?def |class |import |from \S+ import |@\w|\w+ *(:[^=]+)?=[^=])")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign)
_PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)


class Segment(NamedTuple):
    """A closed fenced block with its `language`, which may be empty, or other text, whose `language` is None."""

    text: str
    language: str | None


def extract_program(prompt: str, completion: str, tests: str) -> str:
    """Return the source to run before `tests`. If `completion` holds no program, that source does not compile."""
    if _parse(prompt + completion) is not None:
        return prompt + completion
    reply = completion.replace("\r\n", "\n").rpartition("</think>")[2].partition("<think>")[0]
    tested_names = _get_free_names(tests)
    blocks: list[Statements] = []
    invalid_answer = None
    for index, segment in enumerate(_split_segments(reply)):
        new_blocks = list(_parse_segment(segment, prompt, follows_prompt=index == 0))
        blocks += new_blocks
        if any(_get_implemented_names(block) & tested_names for block in new_blocks):
            invalid_answer = None
        elif not new_blocks and _is_attempted_answer(segment, tested_names):
            invalid_answer = segment.text
    if invalid_answer is not None or not blocks:
        return invalid_answer or prompt + completion
    # A prompt may end in a signature without a body.
    preamble = _parse(prompt) or _parse(prompt + "\n    pass") or []
    answer_index = _find_answer_index(blocks, tested_names)
    if not preamble:
        quoted = [
            block
            for segment in _split_segments(prompt)
            if segment.language is not None and (block := _parse(segment.text))
        ]
        blocks = quoted + blocks
        answer_index += len(quoted)
    statements = preamble + _add_dependencies(blocks, answer_index, tested_names)
    statements.sort(key=lambda statement: getattr(statement, "module", None) != "__future__")
    return "\n".join(map(ast.unparse, statements))


def _split_segments(text: str) -> Iterator[Segment]:
    while opening := _OPENING_FENCE.search(text):
        yield Segment(text[: opening.start()], None)
        text = text[opening.end() + 1 :]
        marker = opening["marker"]
        # A fence that is indented further is part of the code, as in a docstring.
        max_indent = len(opening["indent"] or "") + 3
        closing = re.search(
            rf"(?:^[ \t]{{0,{max_indent}}}|(?<=[^\s`~\"'])){marker}{marker[0]}*(?![^\s\w])(\w)?", text, re.M
        )
        if closing is None or closing[1]:  # The text is truncated, or a new block opens first.
            continue
        lines = text[: closing.start()].split("\n")
        yield Segment("\n".join(line.removeprefix(opening["indent"] or "") for line in lines), opening["language"])
        text = text[closing.end() :]
    yield Segment(text, None)


def _parse_segment(segment: Segment, prompt: str, *, follows_prompt: bool) -> Iterator[Statements]:
    if segment.language is None:
        yield from _parse_unfenced_text(segment.text, prompt if follows_prompt else None)
    elif not segment.language or _PYTHON_LANGUAGE.fullmatch(segment.language):
        # The block may be the body of the prompt's last function.
        block = _parse(textwrap.dedent(segment.text)) or _parse(f"{prompt}\n{segment.text}")
        if block and segment.text.strip():
            yield block


def _parse_unfenced_text(text: str, prompt: str | None) -> Iterator[Statements]:
    lines = text.split("\n")
    index = 0
    if prompt is not None:
        block, line_count = _parse_longest_prefix(lines, prompt)
        if block and _extends_last_statement(block, prompt):
            yield _drop_prose(block)
            index = line_count
        else:
            lines[0] = re.sub(r"^ (?=\S)", "", lines[0])  # The space between a prose prompt and its completion.
    while index < len(lines):
        line_count = 0
        if start := _CODE_START.match(lines[index]):
            block, line_count = _parse_longest_prefix([line.removeprefix(start[1]) for line in lines[index:]])
            if block:
                yield _drop_prose(block)
        index += line_count or 1


def _parse_longest_prefix(lines: list[str], prompt: str = "") -> tuple[Statements, int]:
    """Return the statements and line count of the longest valid prefix. It is never cut inside a body."""
    line_count = len(lines)
    while line_count > 0:
        try:
            return _parse_or_raise(prompt + "\n".join(lines[:line_count])), line_count
        except _PARSE_ERRORS as error:
            error_index = (getattr(error, "lineno", None) or 0) - 1 - prompt.count("\n")
        line_count = min(line_count - 1, error_index)
        while line_count > 0 and not re.match(r"[^\s#]", lines[line_count]):
            line_count -= 1
    return [], 0


def _extends_last_statement(block: Statements, prompt: str) -> bool:
    original = _parse(prompt)
    return original is None or list(map(ast.dump, original)) != list(map(ast.dump, block[: len(original)]))


def _drop_prose(block: Statements) -> Statements:
    """Lines such as `This is correct` and `Output: 3` are valid Python."""

    def is_prose(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Expr):
            return not isinstance(statement.value, ast.Call)
        return isinstance(statement, ast.AnnAssign) and statement.value is None

    return [statement for statement in block if not is_prose(statement)]


def _is_attempted_answer(segment: Segment, tested_names: set[str]) -> bool:
    """Return whether the text of a Python block defines a tested name with a body, even if it does not parse."""
    defined = re.findall(r"^(?:async +)?(?:def|class) +(\w+).*\n\s+\S", segment.text, re.MULTILINE)
    return bool(_PYTHON_LANGUAGE.fullmatch(segment.language or "") and tested_names.intersection(defined))


def _find_answer_index(blocks: list[Statements], tested_names: set[str]) -> int:
    """Return the last block that implements a tested name, else the last that assigns one, else the first."""
    implementing = [index for index, block in enumerate(blocks) if _get_implemented_names(block) & tested_names]
    assigning = [
        index
        for index, block in enumerate(blocks)
        if any(
            isinstance(statement, _ASSIGNMENTS) and _get_bound_names(statement) & tested_names for statement in block
        )
    ]
    return (implementing or assigning or [0])[-1]


def _add_dependencies(blocks: list[Statements], answer_index: int, tested_names: set[str]) -> Statements:
    """Return the answer block, with the statements of other blocks that define the names it uses."""
    answer = blocks[answer_index]
    earlier = [statement for block in blocks[:answer_index] for statement in block]
    later = [statement for block in blocks[answer_index + 1 :] for statement in block]
    revisions = [statement for statement in later if _get_implemented_names([statement])]
    # By priority: a later definition revises a helper, but a later assignment usually belongs to an example.
    providers = [*reversed(revisions), *answer, *reversed(earlier), *later]
    selected = {*answer, *(statement for statement in earlier if "*" in _get_bound_names(statement))}
    pending = tested_names.union(*(_get_free_names(ast.unparse(statement)) for statement in answer))
    resolved = set(vars(builtins)) - tested_names
    while pending := pending - resolved:
        name = min(pending)
        resolved.add(name)
        if provider := next((statement for statement in providers if name in _get_bound_names(statement)), None):
            selected.add(provider)
            pending |= _get_free_names(ast.unparse(provider))
    return [statement for statement in (*earlier, *answer, *later) if statement in selected]


def _get_implemented_names(block: Statements) -> set[str]:
    """Return the functions and classes of `block` that have more than a placeholder for a body."""
    placeholder = re.compile(r"pass|\.\.\.|raise NotImplementedError.*")
    return {
        statement.name
        for statement in block
        if isinstance(statement, _DEFINITIONS)
        and not all(
            placeholder.fullmatch(ast.unparse(line)) for line in statement.body[bool(ast.get_docstring(statement)) :]
        )
    }


def _get_bound_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, (*_ASSIGNMENTS, ast.Try, ast.If)) and "__main__" not in ast.unparse(statement):
        symbols = symtable.symtable(ast.unparse(statement), "program.py", "exec").get_symbols()
        return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return set()


def _get_free_names(source: str) -> set[str]:
    """Return the global names that `source` reads without binding them."""
    tables = [symtable.symtable(source, "program.py", "exec")]
    bound = {symbol.get_name() for symbol in tables[0].get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    for table in tables:
        tables.extend(table.get_children())
    symbols = [symbol for table in tables for symbol in table.get_symbols()]
    return {symbol.get_name() for symbol in symbols if symbol.is_global() and symbol.is_referenced()} - bound


def _parse(source: str) -> Statements | None:
    try:
        return _parse_or_raise(source)
    except _PARSE_ERRORS:
        return None


def _parse_or_raise(source: str) -> Statements:
    module = ast.parse(source)
    compile(module, "program.py", "exec", dont_inherit=True)  # The parser accepts `return` outside a function.
    return module.body
