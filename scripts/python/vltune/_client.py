"""libvltune-feed.so, whose interface is shared/feed/client.h."""

import ctypes
import functools
import json
import os
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from vltune._errors import Error, UsageError
from vltune._programs import FEED_LIBRARY, PROGRAMS, arguments

USAGE_STATUS = 2


class Failure(ctypes.Structure):
    _fields_ = [("status", c_int), ("message", ctypes.c_char * 2048)]


class Setup(ctypes.Structure):
    _fields_ = [
        ("prep_program", c_char_p),
        ("stop", POINTER(c_bool)),
        ("rank", c_int32),
        ("ranks", c_int32),
        ("ranks_on_node", c_int32),
        ("evaluates", c_bool),
    ]


class Array(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("axes", c_int32),
        ("shape", POINTER(c_int64)),
        ("values", c_void_p),
    ]


class Arrays(ctypes.Structure):
    _fields_ = [("items", POINTER(Array)), ("count", c_size_t), ("capacity", c_size_t)]


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(FEED_LIBRARY))
    loaded.vl_client_describe.restype = c_char_p
    return loaded


def release(handle: c_void_p, owner: int, setup: Setup) -> None:
    """Holds `setup` until now. A fork has none of the client's threads."""
    if os.getpid() == owner:
        library().vl_client_close(handle)


class Client:
    def __init__(self, flags: Mapping[str, Any], rank: int, ranks: int, ranks_on_node: int, evaluates: bool):
        self.stop, self.handle, self.thread = c_bool(), c_void_p(), ThreadPoolExecutor(1)
        prep = os.fsencode(PROGRAMS / "vltune-prep")
        setup = Setup(prep, ctypes.pointer(self.stop), rank, ranks, ranks_on_node, evaluates)
        words = [os.fsencode(word) for word in arguments(flags)]
        line = (c_char_p * len(words))(*words)
        try:
            self.wait_for(library().vl_client_open, len(words), line, byref(setup), byref(self.handle))
        finally:
            if self.handle:
                self.close = weakref.finalize(self, release, self.handle, os.getpid(), setup)
        self.facts = json.loads(library().vl_client_describe(self.handle))

    def wait_for(self, function: Callable[..., int], *values: object) -> None:
        """In another thread, since Python would hear of Ctrl-C only after the call."""
        failure = Failure()
        call = self.thread.submit(function, *values, byref(failure))
        try:
            status = call.result()
        except BaseException:
            self.stop.value = True
            call.exception()
            self.stop.value = False
            raise
        if status:
            raise (UsageError if status == USAGE_STATUS else Error)(failure.message.decode(errors="replace"))

    def opened(self) -> c_void_p:
        if not self.close.alive:
            raise ValueError("these batches are closed")
        return self.handle

    def seek(self, epoch: int, sample: int) -> None:
        self.wait_for(library().vl_client_seek, self.opened(), c_int64(epoch), c_int64(sample))

    def next(self) -> list[Array]:
        """Their values last until the next call."""
        arrays = Arrays()
        self.wait_for(library().vl_client_next, self.opened(), byref(arrays))
        return [arrays.items[number] for number in range(arrays.count)]
