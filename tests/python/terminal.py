"""A program in a pseudo-terminal."""

import os
import pty
import select
import termios
import time
from fcntl import ioctl
from struct import pack

CTRL_A, CTRL_C, CTRL_D, UP = "\x01", "\x03", "\x04", "\x1b[A"
COLUMNS = 60


class Terminal:
    def __init__(self, command, home, variables):
        environment = {"TERM": "xterm", "HOME": str(home), **variables}
        self.pid, self.descriptor = pty.fork()
        if self.pid == 0:
            ioctl(0, termios.TIOCSWINSZ, pack("4H", 24, COLUMNS, 0, 0))
            os.chdir(home)
            os.execve(command[0], command, environment)
        self.unread = b""

    def send(self, keys):
        os.write(self.descriptor, keys.encode())

    def expect(self, text):
        """Returns the output up to `text`."""
        while text.encode() not in self.unread:
            assert select.select([self.descriptor], [], [], 30)[0], f"no {text!r} in {self.unread!r}"
            self.unread += os.read(self.descriptor, 4096)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def prompt(self):
        """Waits until the editor has the keyboard, and returns the output before its prompt."""
        before = self.expect("> ")
        while termios.tcgetattr(self.descriptor)[3] & termios.ICANON:
            time.sleep(0.01)
        return before

    def enter(self, keys):
        self.send(keys + "\r")
        self.expect("\n")
        return self.prompt().replace("\r", "")

    def wait(self):
        status, self.pid = os.waitpid(self.pid, 0)[1], None
        return os.waitstatus_to_exitcode(status)
