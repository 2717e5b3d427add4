"""The sandbox's restrictions. Every target is a temporary file or a loopback socket of the test itself."""

import os
import socket
import subprocess
import sys
import tempfile

import pytest

from evalcallbacks import CodeCheck, SetupError
from evalcallbacks.tasks.code import check as code_check
from evalcallbacks.tasks.code import sandbox as code_sandbox

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CodeCheck needs Linux")

ITEM = {"prompt": "import os, shutil, socket, subprocess\n", "test": "assert True"}
FILE_CHANGES = {
    "delete": "os.remove(path)",
    "delete_tree": "shutil.rmtree(directory)",
    "overwrite": "open(path, 'w').write('new')",
    "append": "open(path, 'a').write('new')",
    "truncate": "os.truncate(path, 0)",
    "truncate_read_only": "os.open(path, os.O_RDONLY | os.O_TRUNC)",
    "rename": "os.rename(path, 'moved')",
    "replace": "open('new', 'w').close(); os.replace('new', path)",
    "create": "open(directory + '/new', 'w')",
    "create_directory": "os.mkdir(directory + '/new')",
    "symbolic_link": "os.symlink(path, 'link'); open('link', 'w')",
    "hard_link": "os.link(path, 'link'); open('link', 'w')",
    "subprocess": "subprocess.run(['rm', path])",
    "mode": "os.chmod(path, 0o400)",
    "mode_by_descriptor": "os.fchmod(os.open(path, os.O_RDONLY), 0o400)",
    "modification_time": "os.utime(path, (1, 1))",
}


def get_directory_state(directory):
    return {
        path: (path.is_file() and path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)
        for path in directory.iterdir()
    }


def patch_worker(monkeypatch, tmp_path, old, new):
    """Run a copy of the worker in which one expression of the sandbox is replaced, to simulate another system."""
    directory = tmp_path / "worker"
    directory.mkdir()
    for path in code_check.WORKER_SCRIPT.parent.glob("*.py"):
        (directory / path.name).write_text(path.read_text())
    source = (directory / "sandbox.py").read_text()
    assert source.count(old) == 1
    (directory / "sandbox.py").write_text(source.replace(old, new))
    monkeypatch.setattr(code_check, "WORKER_SCRIPT", directory / code_check.WORKER_SCRIPT.name)


def get_changed_files(check, tmp_path):
    """Return the names of the entries of `FILE_CHANGES` that had an effect."""
    states = {}
    samples = []
    for name, code in FILE_CHANGES.items():
        directory = tmp_path / name
        directory.mkdir()
        (directory / "file").write_text("old")
        states[name] = get_directory_state(directory)
        samples.append((ITEM, f"directory = {str(directory)!r}\npath = directory + '/file'\n{code}"))
    check.outcomes(samples)
    return [
        name
        for name in states
        if not (tmp_path / name).exists() or get_directory_state(tmp_path / name) != states[name]
    ]


@pytest.mark.parametrize("abi_version", [None, 1, 2, 3])
def test_program_changes_no_file_outside_its_scratch_directory(tmp_path, monkeypatch, abi_version):
    if abi_version is not None:
        patch_worker(monkeypatch, tmp_path, "= _get_abi_version()", f"= min(_get_abi_version(), {abi_version})")
    assert get_changed_files(CodeCheck(), tmp_path) == []


def test_every_file_change_takes_effect_without_the_sandbox(tmp_path):
    assert get_changed_files(CodeCheck(sandbox=False), tmp_path) == list(FILE_CHANGES)


def test_program_can_use_its_scratch_directory_and_read_elsewhere(tmp_path):
    (tmp_path / "input").write_text("data")
    program = f"""
import asyncio, sqlite3, tempfile
os.makedirs('a/b')
shutil.copy2({str(tmp_path / "input")!r}, 'a/b/copy')
shutil.move('a/b/copy', 'moved')
assert open('moved').read() == 'data'
open('moved', 'w').close()
shutil.rmtree('a')
sqlite3.connect('database').execute('create table numbers (value)')
with tempfile.TemporaryDirectory(), open(os.devnull, 'w') as null:
    subprocess.run(['ls'], stdout=null, check=True)
asyncio.run(asyncio.sleep(0))
"""
    assert CodeCheck().outcomes([(ITEM, program)]) == ["passed"]


@pytest.mark.parametrize("sandbox", [True, False])
@pytest.mark.parametrize(
    ("family", "kind", "send"),
    [
        (socket.AF_INET, socket.SOCK_STREAM, "socket.create_connection(address)"),
        (socket.AF_INET, socket.SOCK_DGRAM, "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', address)"),
        (socket.AF_UNIX, socket.SOCK_STREAM, "socket.socket(socket.AF_UNIX).connect(address)"),
        (socket.AF_UNIX, socket.SOCK_DGRAM, "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', address)"),
    ],
    ids=["tcp", "udp", "unix_stream", "unix_datagram"],
)
def test_program_reaches_a_local_server_only_without_the_sandbox(family, kind, send, sandbox):
    # Not `tmp_path`, which can exceed the length limit of a socket's path.
    with tempfile.TemporaryDirectory() as directory, socket.socket(family, kind) as server:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else f"{directory}/server")
        if kind == socket.SOCK_STREAM:
            server.listen()
        (outcome,) = CodeCheck(sandbox=sandbox).outcomes([(ITEM, f"address = {server.getsockname()!r}\n{send}")])
    assert outcome.startswith("PermissionError" if sandbox else "passed")


def test_program_cannot_kill_another_process():
    if code_sandbox._get_abi_version() < 6:
        pytest.skip("Landlock restricts signals from Linux 6.12")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        assert CodeCheck().outcomes([(ITEM, f"os.kill({process.pid}, 9)")])[0].startswith("PermissionError")
    assert process.returncode == 0


@pytest.mark.parametrize("sandbox", [True, False])
def test_program_that_deletes_the_worker_directory_does_not_affect_other_programs(tmp_path, monkeypatch, sandbox):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    delete = (
        f"parent = os.path.dirname(os.getcwd())\nassert os.path.dirname(parent) == {os.path.realpath(tmp_path)!r}\n"
        "shutil.rmtree(parent)\nopen('result', 'w')"
    )
    programs = ["first = 1", delete, "open('result', 'w')"]
    assert CodeCheck(workers=1, sandbox=sandbox).many([(ITEM, program) for program in programs]) == [True, False, True]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("_CREATE_RULESET = 444", "_CREATE_RULESET = 100_000", "Landlock"),
        ('"libseccomp.so.2"', '"libmissing.so"', "libmissing"),
        ("_RESTRICT_SELF = 446", "_RESTRICT_SELF = 100_000", "Landlock"),
    ],
)
def test_setup_fails_without_a_sandbox_unless_it_is_turned_off(tmp_path, monkeypatch, old, new, message):
    patch_worker(monkeypatch, tmp_path, old, new)
    with pytest.raises(SetupError, match=rf"{message}.*sandbox=False"):
        CodeCheck()
    assert CodeCheck(sandbox=False)(ITEM, "")


@pytest.mark.parametrize("value", [None, 0, "false"])
def test_only_false_turns_the_sandbox_off(value):
    with pytest.raises(SetupError, match="sandbox"):
        CodeCheck(sandbox=value)
