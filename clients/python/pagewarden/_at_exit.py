"""Keeps a blocking stream that is still held at exit from hanging the interpreter.

Python freezes daemon threads before it finalizes objects, and grpcio's may then hold a call's lock.
Cancelling the call waits for that lock, and so does the call's own finalizer. So such calls are
never freed. The server sees the connection close.
"""

import atexit
import weakref

calls: weakref.WeakSet[object] = weakref.WeakSet()


@atexit.register
def _never_free_calls() -> None:
    if calls:
        import ctypes  # here, so that most programs never pay for it

        for call in calls.copy():  # a reference from Python would be cleared with its module
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(call))
