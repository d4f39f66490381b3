"""confine.py CALLS COMMAND...: runs a command under those of the system unit's settings that need
no systemd. CALLS is the allowed system calls, with commas between; others fail with EPERM.
"""

import ctypes
import errno
import os
import socket
import sys

ALLOW, REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM
EQUAL = 4


class Comparison(ctypes.Structure):
    _fields_ = [
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("values", ctypes.c_uint64 * 2),
    ]


def confine(calls):
    """Loading a filter sets NoNewPrivileges too, and admits only the native architecture."""
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(REFUSE))
    only_unix = Comparison(0, EQUAL, (socket.AF_UNIX, 0))
    for call in calls:
        number = seccomp.seccomp_syscall_resolve_name(call.encode())
        count = int(call == "socket")
        seccomp.seccomp_rule_add_array(rules, ALLOW, number, count, ctypes.byref(only_unix))
    assert seccomp.seccomp_load(rules) == 0
    os.umask(0o027)


if __name__ == "__main__":
    confine(sys.argv[1].split(","))
    os.execvp(sys.argv[2], sys.argv[2:])
