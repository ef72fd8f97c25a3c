"""The command's entry. It imports next to nothing before Ctrl-C and a lack of memory are provided for."""

import os
import signal
import sys


def main() -> None:
    if hears_ctrl_c := signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # a background job does not
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))  # there is nothing to tidy yet
    if sys.platform == "linux" and sys.argv[1:2] != ["exec"]:  # whose program must end as under Python
        from clinfer.memory_cap import supervise_if_capped

        supervise_if_capped()
    from clinfer import cli
    from clinfer.cli.interrupts import raise_on_ctrl_c

    if hears_ctrl_c:
        raise_on_ctrl_c()
    cli.main()


if __name__ == "__main__":
    main()
