"""Two network namespaces, joined by a link with a delay. It needs root and iproute2.

The link is a pair of TUN devices and a process that holds each packet back, since many kernels lack tc's netem.
"""

import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import time
import uuid
from collections import deque

ADDRESSES = "10.232.0.1", "10.232.0.2"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MTU = 65000


@contextlib.contextmanager
def two_hosts(delay):
    """For each, the words that run a command on it. A packet takes ``delay`` seconds each way."""
    spaces = [f"abreast-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with contextlib.ExitStack() as stack:
        for space in spaces:
            subprocess.run(["ip", "netns", "add", space], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", space])
        prefixes = [["ip", "netns", "exec", space] for space in spaces]
        command = [*prefixes[0], sys.executable, __file__, str(delay)]
        relay = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(relay.kill)
        relay.stdout.readline()
        subprocess.run(["ip", "-n", spaces[0], "link", "set", "wire1", "netns", spaces[1]], check=True)
        for index, (space, address) in enumerate(zip(spaces, ADDRESSES, strict=True)):
            wire = f"dev wire{index}"
            for words in ("link set lo up", f"addr add {address}/24 {wire}", f"link set {wire} mtu {_MTU} up"):
                subprocess.run(["ip", "-n", space, *words.split()], check=True)
        yield prefixes


def carry(delay):
    ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in ADDRESSES]
    for index, end in enumerate(ends):
        fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH22x", b"wire%d" % index, _TUN_WITHOUT_HEADER))
    with contextlib.suppress(OSError):  # so that busy cores do not add to the delay
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    print(flush=True)
    held = deque()
    while True:
        for end in select.select(ends, [], [], max(0, held[0][0] - time.monotonic()) if held else None)[0]:
            held.append((time.monotonic() + delay, ends[1 - ends.index(end)], os.read(end, _MTU)))
        while held and held[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # the other end is not up yet
                os.write(*held.popleft()[1:])


if __name__ == "__main__":
    carry(float(sys.argv[1]))
