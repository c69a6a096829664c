"""system_calls.py DIRECTORY NUMBERS SEED...: makes random system calls as several users, and prints what each gives.

It runs once as root on the real kernel, and once under the supervisor. So it needs nothing but Python.
"""

import ctypes
import errno
import json
import os
import random
import shutil
import signal
import stat
import struct
import sys

LIBC = ctypes.CDLL(None, use_errno=True)
TOP, NUMBERS = sys.argv[1], json.loads(sys.argv[2])
HERE, NO_FOLLOW = -100, 0x100
IDS = [0, 11, 12, 13]
MODES = [0o777, 0o755, 0o755, 0o700, 0o750, 0o770, 0o644, 0o666, 0o604, 0o060, 0o711, 0o333]
LISTS = ["system.posix_acl_access", "system.posix_acl_default"]


def call(name, *arguments):
    print(
        name, *(value for value in arguments if isinstance(value, int | str)), end=" -> ", flush=name.startswith("exec")
    )
    words = (ctypes.c_long(v) if isinstance(v, int) else v.encode() if isinstance(v, str) else v for v in arguments)
    result = LIBC.syscall(ctypes.c_long(NUMBERS[name]), *words)
    print(errno.errorcode[ctypes.get_errno()] if result < 0 else result)
    return result


def access_list():
    named = [(2, rng.randrange(8), pick(IDS)), (4, rng.randrange(8), 2**32 - 1), (8, rng.randrange(8), pick(IDS))]
    middle = [*named, (16, rng.randrange(8), 2**32 - 1)] if rng.random() < 0.8 else named[1:2]
    entries = [(1, pick([7, 7, 6]), 2**32 - 1), *middle, (32, rng.randrange(8), 2**32 - 1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


def path():
    return pick(["", "", "../tree/"]) + "/".join(pick("abc") for _ in range(pick([1, 1, 2, 2, 2, 3])))


def attribute():
    name = pick([*LISTS, LISTS[0], "user.note"])
    return name, (value := access_list() if name in LISTS else b"text"), len(value), 0


def file_calls():
    """Return each call's arguments. Descriptor 3 is the tree, and 4 is one of its files."""
    one, other, mode, follow = path(), "new" if rng.random() < 0.5 else path(), pick(MODES), pick([0, NO_FOLLOW])
    ids, name, bits = (pick([*IDS, -1]), pick([*IDS, -1])), pick([*LISTS, "user.note"]), rng.randrange(8)
    flags = pick([os.O_RDONLY, os.O_WRONLY, os.O_RDWR]) | pick([0, 0, os.O_CREAT, os.O_CREAT | os.O_EXCL, os.O_PATH])
    flags |= pick([0, 0, 0, os.O_NOFOLLOW]) | os.O_NONBLOCK
    fresh, node = pick([one, f"{one}/new"]), pick([stat.S_IFREG, stat.S_IFCHR]) | mode
    reading = {"stat": (one, out), "lstat": (one, out), "fstat": (4, out), "newfstatat": (3, one, out, follow)}
    reading |= {"statx": (3, one, follow, 0x7FF, out), "readlink": (one, out, 99), "readlinkat": (3, one, out, 99)}
    reading |= {"access": (one, bits), "faccessat": (3, one, bits), "faccessat2": (3, one, bits, pick([0, 0x200]))}
    owning = {"chown": (one, *ids), "lchown": (one, *ids), "fchown": (4, *ids), "fchownat": (3, one, *ids, follow)}
    owning |= {"chmod": (one, mode), "fchmod": (4, mode), "fchmodat": (3, one, mode), "fchmodat2": (3, one, mode, 0)}
    making = {"open": (fresh, flags, mode), "openat": (3, fresh, flags, mode), "creat": (fresh, mode)}
    making |= {
        "mkdir": (fresh, mode),
        "mkdirat": (3, fresh, mode),
        "symlink": ("a", fresh),
        "symlinkat": ("b", 3, fresh),
    }
    making |= {"mknod": (fresh, node, 259), "mknodat": (3, fresh, node, 259), "truncate": (one, 0), "chdir": (one,)}
    moving = {"unlink": (one,), "rmdir": (one,), "unlinkat": (3, one, 0), "link": (one, other), "rename": (one, other)}
    moving |= {"renameat": (3, one, 3, other), "renameat2": (3, one, 3, other, 1), "linkat": (3, one, 3, other, 0x400)}
    rest = {"utimensat": (3, one, pick([None, struct.pack("4q", 1, 0, 1, 0)]), follow)}
    for prefix, file in (("", one), ("l", one), ("f", 4)):
        rest |= {f"{prefix}getxattr": (file, name, out, 200), f"{prefix}setxattr": (file, *attribute())}
        rest |= {f"{prefix}removexattr": (file, name)}
    return reading | owning | making | moving | rest


def use_files():
    for _ in range(12):
        ctypes.memset(out, 0, len(out))
        name, arguments = pick([pair for pair in file_calls().items() if pair[0] in NUMBERS])
        result = call(name, *arguments)
        if result >= 0 and "stat" in name:
            start = 20 if name == "statx" else 24
            print("  ", struct.unpack_from("IIH", out, start))
        elif result >= 0 and "getxattr" in name:
            print("  ", out.raw[:result].hex())
        if result >= 0 and name.startswith(("open", "creat")):
            os.close(result)
        os.fchdir(3)


def change_ids():
    counts = {"setuid": 1, "setreuid": 2, "setresuid": 3, "setgid": 1, "setregid": 2, "setresgid": 3}
    for name in rng.choices([*counts, "setgroups"], k=4):
        given = (1, struct.pack("I", pick(IDS))) if name == "setgroups" else rng.choices([*IDS, -1], k=counts[name])
        call(name, *given)
    for name in ("setfsuid", "setfsgid") * 2:
        call(name, pick(IDS))
    show_ids()
    call("access", path(), rng.randrange(8))


def show_ids():
    for name in ("getuid", "geteuid", "getgid", "getegid"):
        call(name)
    for name in ("getresuid", "getresgid"):
        call(name, *(ctypes.byref(out, 4 * number) for number in range(3)))
        print("  ", struct.unpack_from("3I", out))
    print("  ", struct.unpack_from(f"{max(call('getgroups', 9, out), 0)}I", out))


def execute():
    words, name = (ctypes.c_char_p * 3)(b"id", pick([b"-u", b"-G"]), None), pick(["execve", "execveat"])
    call(name, *(("id", words, None) if name == "execve" else (3, "id", words, None, 0)))


def as_user(act):
    sys.stdout.flush()
    uid, gid, groups, seed = pick(IDS), pick(IDS), rng.sample(IDS, pick([0, 1])), rng.random()
    if not os.fork():
        rng.seed(seed)
        print("as", uid, gid, groups)
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
        act()
        sys.stdout.flush()
        os._exit(0)
    assert not os.wait()[1]


def fill(directory, depth):
    for name in "abc":
        inner, kind = f"{directory}/{name}", pick(["directory"] * (4 - 2 * depth) + ["file", "file", "link"])
        if kind == "link":
            os.symlink(pick(["a", "b/c", "../tree/c", "absent"]), inner)
        elif kind == "file":
            os.mknod(inner)
        else:
            os.mkdir(inner)
            fill(inner, depth + 1)
        os.lchown(inner, pick(IDS), pick(IDS))
        if kind != "link":
            os.chmod(inner, pick(MODES + [0o1777, 0o2777] * 2 * (kind == "directory")))
            if rng.random() < 0.3:
                os.setxattr(inner, pick(LISTS[: 1 + (kind == "directory")]), access_list())


def round_of(seed):
    print("seed", seed)
    rng.seed(seed)
    os.makedirs(tree := f"{TOP}/{seed}/tree")
    os.chdir(tree)
    os.chmod(".", pick([0o777, 0o755, 0o1777]))
    fill(".", 0)
    shutil.copyfile("/usr/bin/id", "id")
    os.chown("id", pick(IDS), pick(IDS))
    os.chmod("id", pick([0o755, 0o750, 0o700, 0o4755, 0o2755]))
    os.dup2(os.open(".", os.O_RDONLY), 3)
    os.dup2(os.open("open", os.O_RDWR | os.O_CREAT, 0o644), 4)
    for act in (execute, *[use_files] * 8, change_ids, change_ids):
        as_user(act)
    for directory, inner, files in sorted(os.walk(".")):
        for name in sorted(inner + files):
            found = os.lstat(f"{directory}/{name}")
            print(directory, name, stat.filemode(found.st_mode), found.st_uid, found.st_gid)
    os.closerange(3, 9)


def as_setpriv_does():
    os.seteuid(0)
    call("prctl", 8, 1)
    call("setresuid", 11, 11, 11)
    header, capabilities = struct.pack("Ii", 0x20080522, 0), ctypes.create_string_buffer(24)
    LIBC.capget(header, capabilities)
    capabilities[0:4] = capabilities[4:8]
    LIBC.capset(header, capabilities)
    call("setresgid", 12, 12, 12)
    show_ids()


rng, out = random.Random(), ctypes.create_string_buffer(256)
pick = rng.choice
os.umask(0o022)
os.setgroups([])
signal.signal(signal.SIGCHLD, lambda *_: None)
for text in sys.argv[3:]:
    round_of(int(text))
as_setpriv_does()
