"""Confines a process and its descendants: Landlock for files and signals, and seccomp for what Landlock leaves open.

`worker` loads this file by path, so it imports only the standard library.
"""

import ctypes
import errno
import os
import socket

_libc = ctypes.CDLL(None, use_errno=True)

# System calls from number 424 on have the same number on every architecture.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
#: fchmodat2, setxattrat, removexattrat and file_setattr, whose names an older libseccomp does not know.
_RECENT_METADATA_CALLS = (452, 463, 466, 469)

# From linux/landlock.h.
_QUERY_VERSION = 1
_RULE_PATH_BENEATH = 1
_WRITE_FILE = 1 << 1
_REMOVE = 1 << 4 | 1 << 5
_MAKE_DEVICE = 1 << 6 | 1 << 11
_MAKE_OTHER = 1 << 7 | 1 << 8 | 1 << 9 | 1 << 10 | 1 << 12
_REFER = 1 << 13
_TRUNCATE = 1 << 14
_IOCTL_DEVICE = 1 << 15
_SCOPE_SIGNAL = 1 << 1
_RIGHTS_BY_ABI_VERSION = {
    1: _WRITE_FILE | _REMOVE | _MAKE_DEVICE | _MAKE_OTHER,
    2: _REFER,
    3: _TRUNCATE,
    5: _IOCTL_DEVICE,
}
_SIGNAL_ABI_VERSION = 6

# From seccomp.h.
_ACTION_ALLOW = 0x7FFF0000
_ACTION_ERRNO = 0x00050000
_COMPARE_MASKED_EQUAL = 7
_SOCKET_TYPE_MASK = 0xF
_METADATA_CALLS = (
    *("chmod", "fchmod", "fchmodat", "chown", "fchown", "lchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat"),
    *("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr"),
)


class _PathBeneath(ctypes.Structure):
    _layout_ = "ms"
    _pack_ = 1
    _fields_ = (("allowed_access", ctypes.c_uint64), ("parent_fd", ctypes.c_int32))


class _ArgumentComparison(ctypes.Structure):
    _fields_ = (("index", ctypes.c_uint), ("op", ctypes.c_int), ("mask", ctypes.c_uint64), ("value", ctypes.c_uint64))


class Sandbox:
    """Restrictions that each forked child applies to itself. Raises `OSError` without Landlock or libseccomp."""

    def __init__(self) -> None:
        self._abi_version = _get_abi_version()
        self._rights = sum(rights for version, rights in _RIGHTS_BY_ABI_VERSION.items() if version <= self._abi_version)
        self._seccomp = ctypes.CDLL("libseccomp.so.2")
        self._seccomp.seccomp_init.restype = ctypes.c_void_p
        self._filter = ctypes.c_void_p(self._seccomp.seccomp_init(_ACTION_ALLOW))
        self._add_seccomp_rules()

    def enter(self, writable_directory: str) -> None:
        """Irreversibly restrict this process. It must have one thread."""
        # This also sets no_new_privs, which Landlock requires.
        _check_seccomp_status(self._seccomp.seccomp_load(self._filter))
        scopes = _SCOPE_SIGNAL if self._abi_version >= _SIGNAL_ABI_VERSION else 0
        attributes = (ctypes.c_uint64 * 3)(self._rights, 0, scopes)
        ruleset = _call_landlock(_CREATE_RULESET, ctypes.addressof(attributes), ctypes.sizeof(attributes), 0)
        allowed_rights = {writable_directory: ~_MAKE_DEVICE, os.devnull: _WRITE_FILE | _TRUNCATE | _IOCTL_DEVICE}
        for path, rights in allowed_rights.items():
            rule = _PathBeneath(self._rights & rights, os.open(path, os.O_PATH))
            _call_landlock(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, ctypes.addressof(rule), 0)
            os.close(rule.parent_fd)
        _call_landlock(_RESTRICT_SELF, ruleset, 0)
        os.close(ruleset)

    def _add_seccomp_rules(self) -> None:
        # Landlock's own network rules need a recent kernel, and cover only some protocols.
        for call in ("socket", "io_uring_setup"):
            self._add_seccomp_rule(call, errno.EACCES)
        # asyncio needs a stream pair. A datagram pair could send to any local socket.
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            self._add_seccomp_rule("socketpair", errno.EACCES, (1, _SOCKET_TYPE_MASK, kind))
        # seccomp cannot read paths, so these succeed without effect: an error would fail `shutil.copy` everywhere.
        for metadata_call in (*_METADATA_CALLS, *_RECENT_METADATA_CALLS):
            self._add_seccomp_rule(metadata_call, 0)
        if not self._rights & _TRUNCATE:
            self._add_seccomp_rule("truncate", errno.EACCES)
            self._add_seccomp_rule("openat2", errno.ENOSYS)
            for call, flags_index in (("open", 1), ("openat", 2)):
                for mode in (os.O_RDONLY, os.O_ACCMODE):  # Neither asks Landlock for write access.
                    comparison = (flags_index, os.O_ACCMODE | os.O_TRUNC, mode | os.O_TRUNC)
                    self._add_seccomp_rule(call, errno.EACCES, comparison)

    def _add_seccomp_rule(self, call: str | int, error_number: int, *comparisons: tuple[int, int, int]) -> None:
        """Make `call` return `error_number` if `arguments[index] & mask == value` for each of `comparisons`."""
        number = self._seccomp.seccomp_syscall_resolve_name(call.encode()) if isinstance(call, str) else call
        array = (_ArgumentComparison * len(comparisons))(
            *(_ArgumentComparison(index, _COMPARE_MASKED_EQUAL, mask, value) for index, mask, value in comparisons)
        )
        action = _ACTION_ERRNO | error_number
        _check_seccomp_status(self._seccomp.seccomp_rule_add_array(self._filter, action, number, len(array), array))


def _get_abi_version() -> int:
    return _call_landlock(_CREATE_RULESET, 0, 0, _QUERY_VERSION)


def _call_landlock(*arguments: int) -> int:
    result: int = _libc.syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result


def _check_seccomp_status(status: int) -> None:
    if status < 0:
        raise OSError(f"seccomp: {os.strerror(-status)}")
