"""The calls of the Windows API that shmvec makes from Python. Each raises OSError if it fails."""

import ctypes
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, UINT
from typing import Any

_library = ctypes.WinDLL("kernel32", use_last_error=True)
THIS_PROCESS = -1


def _function(name: str, result: Any, *arguments: Any, failure: Any = None) -> Any:
    def check(value: Any, *_: Any) -> Any:
        if value == failure if failure else not value:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = _library[name]
    function.restype, function.argtypes, function.errcheck = result, arguments, check
    return function


_WAIT_FAILED, _NO_FILE = 0xFFFFFFFF, HANDLE(-1).value

AssignProcessToJobObject = _function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
CloseHandle = _function("CloseHandle", BOOL, HANDLE)
CreateEvent = _function("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
CreateFile = _function(
    "CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE, failure=_NO_FILE
)
CreateJobObject = _function("CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
CreatePipe = _function("CreatePipe", BOOL, LPVOID, LPVOID, LPVOID, DWORD)
DeviceIoControl = _function(
    "DeviceIoControl", BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID, DWORD, LPVOID, LPVOID
)
DuplicateHandle = _function(
    "DuplicateHandle", BOOL, HANDLE, HANDLE, HANDLE, LPVOID, DWORD, BOOL, DWORD
)
OpenFileMapping = _function("OpenFileMappingW", HANDLE, DWORD, BOOL, LPCWSTR)
OpenProcess = _function("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
PeekNamedPipe = _function("PeekNamedPipe", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID, LPVOID)
QueryInformationJobObject = _function(
    "QueryInformationJobObject", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD, LPVOID
)
SetEvent = _function("SetEvent", BOOL, HANDLE)
SetInformationJobObject = _function(
    "SetInformationJobObject", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD
)
TerminateJobObject = _function("TerminateJobObject", BOOL, HANDLE, UINT)
TerminateProcess = _function("TerminateProcess", BOOL, HANDLE, UINT)
WaitForMultipleObjects = _function(
    "WaitForMultipleObjects", DWORD, DWORD, LPVOID, BOOL, DWORD, failure=_WAIT_FAILED
)
SetErrorMode = _library["SetErrorMode"]  # it cannot fail
