"""The disk cache: bytes by key, in a folder that is private to the user and bounded in size.

There are no locks. An entry appears by a rename and carries a checksum, so a process may race with others or be killed
at any point. Whatever goes wrong with the disk is a miss.
"""

import contextlib
import hashlib
import json
import os
import re
import stat
from typing import Any

from tir.errors import TirError
from tir.runtime.fingerprint import fingerprint

OFF = ("", "0", "off", "none", "false")
_DEFAULT_MIB = 512
_BLOCK = 4096  # What a disk rounds each file up to.
_CHECKSUM_BYTES = 32
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}|\.[0-9a-f]{32}\.partial")

# To add up the folder at each write would be slow. This file grows by a byte for each block that is written, and
# eviction runs when they come to an eighth of the limit. It leaves room for the next eighth.
_WRITE_COUNTER = "tally"
_EVICTIONS_PER_LIMIT = 8


def open_cache() -> "DiskCache | None":
    """The cache that the environment asks for, unless it is off or its folder cannot be trusted."""
    root = os.environ.get("TIR_CACHE_DIR")
    if root is not None and root.strip().lower() in OFF:
        return None
    if root is None:
        homes = (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"))
        root = next((os.path.join(home, "tir") for home in homes if os.path.isabs(home)), None)
    if root is None:
        return None
    limit, root = _limit(), os.path.expanduser(root)
    folder = os.path.join(root, f"user-{os.geteuid()}")
    try:
        if not os.path.lexists(folder):
            for each in (root, folder):
                os.makedirs(each, 0o700, exist_ok=True)
        status = os.lstat(folder)
    except OSError:
        return None
    return DiskCache(folder, limit) if stat.S_ISDIR(status.st_mode) and _is_private(status) else None


def _limit() -> int:
    text = os.environ.get("TIR_CACHE_MB", "").strip() or str(_DEFAULT_MIB)
    if not re.fullmatch(r"\d{1,12}(\.\d+)?", text):
        raise TirError(f"TIR_CACHE_MB must be a number of megabytes, not {text!r}")
    return int(float(text) * 2**20)


def _is_private(status: os.stat_result) -> bool:
    """Entries are run as native code, so nobody else may have written them."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def key_of(*parts: Any) -> str:
    """The key of what this compiler, on this machine, makes of some JSON values."""
    return hashlib.sha256(json.dumps([fingerprint(), *parts], check_circular=False).encode()).hexdigest()


class DiskCache:
    def __init__(self, folder: str, limit: int) -> None:
        self.folder, self._limit = folder, limit

    def get(self, key: str) -> bytes | None:
        path = os.path.join(self.folder, key)
        try:
            with open(path, "rb") as file:
                if not _is_private(os.fstat(file.fileno())):
                    return None
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(key, data):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # The least recently used entries are evicted first.
        return data

    def put(self, key: str, data: bytes) -> None:
        entry = _checksum(key, data) + data
        if len(entry) * _EVICTIONS_PER_LIMIT > self._limit:  # It would evict too much else.
            return
        # The counter comes first, so that it covers what a killed writer leaves.
        with (
            contextlib.suppress(OSError),
            open(os.path.join(self.folder, _WRITE_COUNTER), "ab", 0, opener=_private) as counter,
        ):
            counter.write(bytes(_blocks(len(entry))))
            try:
                write_atomically(os.path.join(self.folder, key), entry, 0o600)
            finally:
                if counter.tell() * _BLOCK * _EVICTIONS_PER_LIMIT > self._limit:
                    counter.truncate(0)
                    self._evict()

    def _evict(self) -> None:
        files = []
        for name in filter(_ENTRY_NAME.fullmatch, os.listdir(self.folder)):
            with contextlib.suppress(OSError):
                status = os.lstat(path := os.path.join(self.folder, name))
                files.append((status.st_mtime_ns, status.st_size, path))
        room = self._limit - self._limit // _EVICTIONS_PER_LIMIT
        for _, size, path in sorted(files, reverse=True):
            room -= _blocks(size) * _BLOCK
            if room < 0:
                with contextlib.suppress(OSError):
                    os.unlink(path)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _blocks(size: int) -> int:
    return size // _BLOCK + 1


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def write_atomically(path: str, data: bytes, mode: int = 0o666, is_durable: bool = False) -> None:
    """Write beside `path`, and rename. With `is_durable`, the promise also holds if the power fails."""
    partial = os.path.join(os.path.dirname(path), f".{os.urandom(16).hex()}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
