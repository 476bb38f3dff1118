"""A relay in front of a server, which can go as abruptly as a killed server, and come back."""

import contextlib
import select
import socket
import threading


class Relay:
    def __init__(self, server_port):
        self.dead = False
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._closed = False
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self):
        self.dead = self._closed = True
        self._thread.join()
        self._listener.close()

    def _accept(self):
        while not self._closed:
            if select.select([self._listener], [], [], 0.01)[0]:
                client, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=(client,), daemon=True).start()

    def _carry(self, client):
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._server_port)) as server,
        ):
            while not self.dead:
                for source in select.select([client, server], [], [], 0.01)[0]:
                    if self.dead or not (data := source.recv(65536)):
                        return
                    (server if source is client else client).sendall(data)
