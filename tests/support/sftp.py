"""An SFTP server on loopback that serves one folder."""

import contextlib
import functools
import os
import socket
import threading

import paramiko

from tests.support.environment import ACCESS_KEY, SECRET_KEY


class SftpServer:
    """Use it as a context manager. `written` has the name of each file that was opened for writing."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.written = folder, []
        self._listener, self._transports = socket.create_server(("127.0.0.1", 0)), []
        self._key = paramiko.ECDSAKey.generate()
        self.url = f"sftp://{ACCESS_KEY}:{SECRET_KEY}@127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._serve, daemon=True).start()
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.hang_up()

    def hang_up(self):
        while self._transports:
            self._transports.pop().close()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                connection = self._listener.accept()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._transports.append(transport := paramiko.Transport(connection))
                transport.add_server_key(self._key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, _Files, self)
                transport.start_server(threading.Event(), _Login())


class _Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if (username, password) == (ACCESS_KEY, SECRET_KEY) else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, channel):
        return paramiko.OPEN_SUCCEEDED


def _with_status(method):
    @functools.wraps(method)
    def call(self, path, *arguments):
        try:
            result = method(self, f"{self.server.folder}{path}", *arguments)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return call


class _Files(paramiko.SFTPServerInterface):
    def __init__(self, login, server):
        self.server = server

    @_with_status
    def list_folder(self, path):
        return [paramiko.SFTPAttributes.from_stat(entry.stat(), entry.name) for entry in os.scandir(path)]

    @_with_status
    def stat(self, path):
        return paramiko.SFTPAttributes.from_stat(os.stat(path))

    @_with_status
    def open(self, path, flags, attributes):
        handle, is_writing = paramiko.SFTPHandle(flags), flags & os.O_WRONLY
        handle.readfile = handle.writefile = os.fdopen(os.open(path, flags, 0o600), "wb" if is_writing else "rb")
        if is_writing:
            self.server.written.append(os.path.basename(path))
        return handle

    @_with_status
    def posix_rename(self, path, target):
        os.replace(path, f"{self.server.folder}{target}")

    @_with_status
    def mkdir(self, path, attributes):
        os.mkdir(path)

    @_with_status
    def rmdir(self, path):
        os.rmdir(path)

    @_with_status
    def remove(self, path):
        os.remove(path)
