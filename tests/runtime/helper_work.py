"""Work for helper processes. It is apart from the tests, since a bare helper imports no library."""

import os
import sys
import time

from clinfer.errors import InputError
from clinfer.runtime.helpers import requests


def serving():
    for request in requests():
        os.write(1, b"a driver's chatter\n")
        if request == "hang":
            time.sleep(600)
        elif request == "crash":
            os._exit(7)
        elif request == "refuse":
            raise InputError("planted")
        yield request, sys.flags.no_site


def sleep(seconds):
    yield time.sleep(seconds)
