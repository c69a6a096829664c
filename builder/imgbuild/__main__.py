"""The `imgbuild` program."""

import signal
import sys

INTERRUPTED = 130


def main() -> None:
    try:
        from imgbuild import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception:
        # A module that is interrupted while it loads may raise anything. The signal has started this timer.
        if not signal.getitimer(signal.ITIMER_REAL)[0]:
            raise
        sys.exit(INTERRUPTED)


if __name__ == "__main__":
    main()
